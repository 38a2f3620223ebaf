"""The student's model card, and the branch of the hub that it goes to."""

import json
import os
import re
from contextlib import AbstractContextManager
from pathlib import Path

import yaml
from huggingface_hub import HfApi, ModelCard, ModelCardData
from transformers import PreTrainedModel

from gold import disk
from gold.config import GOLDConfig
from gold.patches import pushing_without
from gold.tokens.adapters import BASE
from gold.tokens.chat import Message, needs_parts, with_parts
from gold.tokens.vocabulary import Vocabulary
from gold.training.run.folder import QUOTING
from gold.training.run.record import FILE_NAME, Record, teachers_of

_METHODS = {
    "jsd": "generalised knowledge distillation",
    "uld": "universal logit distillation",
    "hybrid": "GOLD's hybrid loss",
    "prefix": "a comparison of the next piece of text, across tokenizers",
    "sft": "plain fine-tuning, in which a teacher only writes missing answers",
}
_HEADING, _SCORES_HEADING = "## Distillation", "## Held-out scores"
_SCORES_BEGIN, _SCORES_END = "<!-- gold's scores -->", "<!-- end of gold's scores -->"


_USAGE = """
# {base}, {made}

## Use

```python
from transformers import pipeline

name = "."  # This model's folder, or its name on the hub.
ask = pipeline("{task}", name{more})
ask({prompt}, max_new_tokens=128, do_sample=False{unset})
```
"""
_ADAPTER = (
    "\nThis is an adapter. `gold export --model FOLDER --output_dir MERGED` merges it into plain weights.\n"
)
_OWN_TOKENIZER = ", tokenizer=name"
_ADAPTERS_TAG = re.compile("lora$|base_model:adapter:")
# As transformers and peft write them.
_BLANK_FORM = re.compile("This model card has been generated automatically|# Model Card for Model ID")
# Other values of these, in a model's generation config, change its greedy answers.
_GREEDY = {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "num_beams": 1, "min_new_tokens": 0}


def public_name(name: str) -> str:
    """A folder's path says nothing to readers, and may say too much about the machine."""
    return Path(name).name if os.path.isabs(name) or Path(name).expanduser().is_dir() else name


def write_card(path: Path, run: Record, model: PreTrainedModel, vocabulary: Vocabulary) -> None:
    """Its example asks the student as the run did, and so gets the answers that were scored."""
    name, is_adapter = run["student"]["name"], hasattr(model, "peft_config")
    question: Message = {"role": "user", "content": "Hello"}
    chat = [with_parts(question) if needs_parts(vocabulary.tokenizer) else question]
    is_raw = not run.get("has_read_chats", vocabulary.conversational)
    config = model.generation_config
    unset = (
        f", {key}={value}" for key, value in _GREEDY.items() if getattr(config, key) not in (None, value)
    )
    task = "image-text-to-text" if run.get("reads_images") else "text-generation"
    data = ModelCardData(
        base_model=name if name and public_name(name) == name and not Path(name).exists() else None,
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag=task,
    )
    usage = _USAGE.format(
        task=task,
        prompt=json.dumps("Hello" if is_raw and not run.get("reads_images") else chat),
        unset="".join(unset),
        made="fine-tuned" if run["objective"] == "sft" or _is_by_rewards_alone(run) else "distilled",
        base=f"`{public_name(name) or 'a model with no name'}`",
        more=_OWN_TOKENIZER if is_adapter else "",
    )
    ModelCard(f"---\n{data.to_yaml()}\n---\n{usage}{_ADAPTER if is_adapter else ''}").save(path)
    add_to_card(path, run)


def _is_by_rewards_alone(run: Record) -> bool:
    return run["settings"].get("distillation_weight") == 0


def _named(teacher: Record) -> str:
    revision = teacher["commit"] or teacher["revision"]
    name = (
        f"`{public_name(teacher['name']) or 'a model with no name'}`{f' at `{revision}`' if revision else ''}"
    )
    return name + (f" (the student itself, as a `{teacher['kind']}` teacher)" if "kind" in teacher else "")


def add_to_card(path: Path, run: Record) -> None:
    card, settings = ModelCard.load(path), run["settings"]
    card.data.tags = list(dict.fromkeys([*(card.data.tags or []), "gold", "distillation"]))
    teachers = " and ".join(map(_named, teachers_of(run).values()))
    objectives = "; and ".join(f"`{name}`: {_METHODS[name]}" for name in run["objective"].split(" and "))
    others = {
        True: "the teacher's samples",
        False: "the data's completions",
        None: "the data's completions, or the teacher's where it had none",
    }[settings["seq_kd"]]
    warmup, steps = settings["lmbda_warmup_steps"], "the steps"
    if warmup:
        steps += f" after the first {warmup:{'.0%' if warmup < 1 else 'g'}}"
    share = settings.get("vary_prompts")
    varied = f"After the first epoch, {share:.0%} of the prompts were varied. " if share else ""
    if settings.get("new_prompts"):
        varied += f"A model wrote up to {settings['new_prompts']:,} more prompts for that. "
    made, method = f"Distilled from {teachers}", f"The objective was {objectives}. "
    rewards = ", ".join(f"`{name}`" for name in run.get("functions", {}).get("reward_funcs", ()))
    if rewards:
        method += f"Its samples were rewarded by {rewards}. "
    if _is_by_rewards_alone(run):
        made, method = f"Trained on the rewards of {rewards} alone", ""
    elif run["objective"] == "sft":
        has_teacher = run["fingerprints"]["teacher"] != "none"
        made = f"Fine-tuned, beside the teacher {teachers}," if has_teacher else "Fine-tuned"
    section = (
        f"{_HEADING}\n\n"
        f"{made} with gold {run['versions']['gold']}. {method}"
        f"{settings['lmbda']:.0%} of {steps} trained on the student's own "
        f"samples, and any others on {others}. {varied}`{FILE_NAME}` holds every setting.\n\n"
    )
    opening, marker, rest = card.text.partition("## ")
    card.text = opening + section + marker + rest
    card.save(path)


def put_scores_on_card(path: Path, table: str) -> None:
    """`table` is Markdown. It takes the place of an earlier one, and the rest of the card stays."""
    before, _, after = _split_at_scores(path.read_text("utf-8"))
    section = f"{_SCORES_BEGIN}\n{_SCORES_HEADING}\n\n{table}\n{_SCORES_END}" + (after or "\n")
    disk.replace(path, f"{before.rstrip()}\n\n{section}".encode(errors="replace"))


def _split_at_scores(card: str) -> tuple[str, str, str]:
    """Returns a card's text before its table of scores, that table, and the text after it."""
    before, _, rest = card.partition(_SCORES_BEGIN)
    section, _, after = rest.partition(_SCORES_END)
    return before, section.strip().removeprefix(_SCORES_HEADING).strip(), after


def keep_edits(source: Path, target: Path, keeps_scores: bool) -> None:
    """Gives the new card of a student's plain weights what its `source` card has more, such as a licence."""
    try:
        old, card = ModelCard(disk.read_text(source), ignore_metadata_errors=True), ModelCard.load(target)
    except yaml.YAMLError as error:
        raise ValueError(f"the header of {source} is not YAML: {error}") from None
    own, theirs = card.data.to_dict(), old.data.to_dict()
    tags = [tag for tag in theirs.get("tags", ()) if not _ADAPTERS_TAG.match(str(tag))]
    card.data = ModelCardData(**theirs | own | {"tags": list(dict.fromkeys([*own["tags"], *tags]))})
    before, scores, after = _split_at_scores(old.text)
    if not _BLANK_FORM.search(old.text):
        card.text = (before + after).replace(_ADAPTER, "").replace(_OWN_TOKENIZER, "")
    card.save(target)
    if scores and keeps_scores:
        put_scores_on_card(target, scores)


def push_card(path: Path, repository: str, args: GOLDConfig) -> None:
    """The student was pushed before its scores were known."""
    HfApi(token=args.hub_token).upload_file(
        path_or_fileobj=path,
        path_in_repo=path.name,
        repo_id=repository,
        revision=args.hub_revision,
        commit_message="Add the held-out scores",
    )


def open_branch(repository: str, branch: str, token: str | None, may_replace: bool) -> None:
    """Creates the branch if need be, and raises if it holds a model that must not be replaced."""
    api = HfApi(token=token)
    branches = {entry.name for entry in api.list_repo_refs(repository).branches}
    if branch not in branches:
        api.create_branch(repository, branch=branch, exist_ok=True)
        # It starts as a copy of main, whose record would pass for another run's if this one stops early.
        if api.file_exists(repository, FILE_NAME, revision=branch):
            api.delete_file(FILE_NAME, repository, revision=branch)
    elif not may_replace and api.file_exists(repository, FILE_NAME, revision=branch):
        raise ValueError(
            f"branch {branch!r} of {repository} holds another run's model. Choose another "
            "hub_model_revision, or set overwrite_hub_revision=True"
        )


def without_private_files(args: GOLDConfig) -> AbstractContextManager[None]:
    """Keeps the files that quote the data out of a push."""

    def private_files() -> list[str]:
        private = [] if args.push_completions else list(QUOTING)
        if (Path(args.output_dir) / BASE).exists():
            # It belongs to the link to the base's weights, which stays here.
            private.append("config.json")
        return private

    return pushing_without(private_files)
