"""Each of gold's own fields changes what a run does, or is refused."""

import contextlib
import dataclasses
import io
from importlib import import_module

import pytest
from transformers import AutoTokenizer, TrainingArguments

from gold import GOLDConfig
from proving import PROVEN
from support import Recording, chat, save_model, tiny_model, weights

pytestmark = pytest.mark.slow

TURNS = [*chat("Why?", "204 zebras.")["messages"], *chat("And?", "They ran far.")["messages"]]
ROWS = [
    {"messages": TURNS, "talk": TURNS[:2], "title": "T"},
    {"text": "Once upon a time", "talk": TURNS[2:], "title": "T", "body": "Twice"},
]
SAMPLING, ULD, HYBRID = {"lmbda": 1.0}, {"objective": "uld"}, {"objective": "hybrid"}
SKIPS = "uld_skip_student_eos", "uld_skip_teacher_eos"
WEIGHTS = dict.fromkeys(["uld_hybrid_matched_weight", "uld_hybrid_unmatched_weight"], 0.5)
LOGGING = {"log_completions": True, "log_completions_steps": 1}
NOTED = [{**chat("Q", "A"), "privileged_context": "It is A.", "hint": "Not B."}]
PRIVILEGED = {"use_privileged_context": True, "train_dataset": NOTED}
OWN_TEACHER = {
    "teacher_model": None,
    "teacher_model_kind": "ema",
    "teacher_system_prompt": "Hm.",
    "max_steps": 2,
}
# For each field: a value, and the settings under which it matters. Others get a value by their type.
TRIALS = {
    "objective": ("uld", {}),
    "beta": (0.9, {}),
    "teacher_top_k": (2, {}),
    "temperature": (5.0, SAMPLING),
    "uld_use_hybrid_loss": (True, {"use_uld_loss": True}),
    "use_extended_uld": (False, ULD),
    "uld_token_merge_strategy": ("bayesian", ULD),
    **{name: (2.0, {**HYBRID, **WEIGHTS}) for name in WEIGHTS},
    **{name: (False, {**ULD, other: False}) for name, other in (SKIPS, SKIPS[::-1])},
    "uld_crossentropy_weight": (1.0, {}),
    "defaults": ("trl", {"train_dataset": [{"prompt": "Q", "completion": "A"}]}),
    "dataset_test_size": (1, {}),
    "seq_kd": (True, {}),
    "sharpen_teacher": (True, {}),
    "teach_empty_reasoning": (True, {}),
    "hidden_state_weight": (10.0, {"max_steps": 4}),
    "vary_prompts": (
        1.0,
        {"train_dataset": [chat(f"Add {n} and {n * n}") for n in range(4)], "max_steps": 3},
    ),
    "reasoning": ("drop", {"train_dataset": [chat("Q", "<think>\nHm.\n</think>\n\nA")]}),
    "lmbda": (1.0, {}),
    "lmbda_warmup_steps": (1, SAMPLING),
    "top_p": (0.01, SAMPLING),
    "top_k": (1, SAMPLING),
    "max_completion_length": (3, SAMPLING),
    "max_new_tokens": (3, {**SAMPLING, "max_completion_length": None, "max_length": 64}),
    "num_generations": (2, SAMPLING),
    "model_init_kwargs": ({"dtype": "bfloat16"}, {}),
    "teacher_model_init_kwargs": ({"dtype": "bfloat16"}, {}),
    "teacher_model_name_or_path": ("@teacher", {"teacher_model": None, "uld_crossentropy_weight": 1.0}),
    "teacher_tokenizer_name_or_path": ("@other template", {}),
    "disable_dropout": (False, {"model": "@with dropout"}),
    "max_length": (20, {}),
    "truncation_mode": ("keep_end", {"max_length": 20}),
    "chat_template_path": ("@teacher", {}),
    "dataset_text_field": ("body", {}),
    "dataset_messages_field": ("talk", {}),
    "dataset_prompt_field": ("title", SAMPLING),
    "dataset_completion_field": ("b", {"train_dataset": [{"question": "Q", "answer": "A", "b": "B"}]}),
    "chat_prompts": (False, {"train_dataset": [{"prompt": "Q", "completion": "A"}]}),
    "use_privileged_context": (True, {"train_dataset": NOTED}),
    "privileged_context_column": ("hint", PRIVILEGED),
    "teacher_prompt_template": ("{privileged_context}: {prompt}", PRIVILEGED),
    "teacher_system_prompt": ("Be brief.", {}),
    "teacher_model_kind": ("live", {**OWN_TEACHER, "teacher_model_kind": None}),
    "teacher_update_rate": (0.9, OWN_TEACHER),
    "teacher_sync_steps": (2, OWN_TEACHER),
    "dataset_num_proc": (2, {}),
    "eos_token": ("<|turn|>", {}),
    "pad_token": ("<|turn|>", {}),
    "shuffle_dataset": (True, {"train_sampling_strategy": "sequential", "train_dataset": ROWS * 4}),
    "pad_to_multiple_of": (64, {}),
    "completion_only_loss": (True, {}),
    "log_completions": (True, {"max_steps": 100, "train_dataset": [{"text": "a"}]}),
    "log_completions_steps": (2, LOGGING),
    "num_completions_to_print": (1, LOGGING),
}
# These files prove the options that need a server, a checkpoint, several processes or remote code.
for module in (
    "derivation.test_command",
    "training.run.test_hub",
    "training.run.test_survival",
    "models.test_setup",
    "teachers.test_local",
    "teachers.test_served",
    "teachers.test_several",
    "training.test_images",
    "training.test_new_prompts",
    "training.test_rewards",
    "training.test_tools",
    "vllm_engines.test_server",
):
    import_module(module)
INHERITED = {entry.name for entry in dataclasses.fields(TrainingArguments)}
OWN = [entry for entry in dataclasses.fields(GOLDConfig) if entry.name not in INHERITED | PROVEN]
UNSUPPORTED = {entry.name for entry in OWN if entry.metadata["help"].startswith("Not supported")}
# These do nothing by themselves. The tests of vLLM, of Weights & Biases and of the batch show what they do.
DEPENDENT = {entry.name for entry in OWN if entry.name.startswith(("vllm_", "wandb_"))} | {
    "generation_batch_size",
    "assistant_only_loss",
}


def observe(make_trainer, settings):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        trainer = make_trainer(Recording, **{"train_dataset": ROWS, "max_steps": 1, **settings})
        trainer.train()
    return (
        [batch[key].tolist() for batch in trainer.batches for key in ("input_ids", "teacher_input_ids")],
        weights(trainer.model).tolist(),
        printed.getvalue().count("completion: "),
        trainer.get_train_dataloader().num_workers,
    )


# TRL's scripts may keep vLLM's options while it is off, so those are only said to do nothing.
@pytest.mark.filterwarnings("ignore", "error:use_vllm is off")
@pytest.mark.parametrize("entry", OWN, ids=lambda entry: entry.name)
def test_a_field_takes_effect_or_is_refused(entry, make_trainer, student, teacher, tmp_path):
    other = "set" if entry.default is None or isinstance(entry.default, str) else entry.default + 1
    value, settings = TRIALS.get(
        entry.name, (not entry.default if isinstance(entry.default, bool) else other, {})
    )
    folders = {"@student": student, "@teacher": teacher}
    if entry.name == "disable_dropout":
        folders["@with dropout"] = save_model(tmp_path / "dropout", "bytes", attention_dropout=0.5)

    if entry.name == "teacher_tokenizer_name_or_path":
        folders["@other template"] = str(tmp_path / "tokenizer")
        AutoTokenizer.from_pretrained(teacher, chat_template=None).save_pretrained(tmp_path / "tokenizer")
        (tmp_path / "tokenizer/chat_template.jinja").unlink(missing_ok=True)

    def run(**changes):
        values = {**settings, **changes}.items()
        return observe(make_trainer, {name: folders.get(str(given), given) for name, given in values})

    try:
        changed = run(**{entry.name: value})
    except (ValueError, UserWarning) as error:
        refusal = str(error)
    else:
        assert changed != run()
        return
    assert entry.name in refusal
    assert entry.name in UNSUPPORTED | DEPENDENT


def test_the_same_settings_give_the_same_observation(make_trainer):
    assert observe(make_trainer, SAMPLING) == observe(make_trainer, SAMPLING)


def test_compute_metrics_gets_the_students_logits(make_trainer):
    def width(prediction):
        return {"width": prediction.predictions.shape[-1], "rows": len(prediction.label_ids)}

    results = make_trainer(eval_dataset=ROWS, compute_metrics=width).evaluate()
    assert (results["eval_width"], results["eval_rows"]) == (tiny_model("bytes").config.vocab_size, 2)
