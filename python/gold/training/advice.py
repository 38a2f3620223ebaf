"""Warnings about settings that run, but spoil the run."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from transformers import PreTrainedModel

from gold.config import GOLDConfig
from gold.data.scan import Scan
from gold.data.stored import TeacherInfo
from gold.data.template import Template
from gold.loss.criterion import Criterion
from gold.options.data import CONTEXT_OPTIONS, ColumnOptions
from gold.options.fields import changed
from gold.rollout.tools import Toolbox
from gold.teachers.base import Teacher
from gold.teachers.resolve import TeacherSpec
from gold.teachers.stored import wrote_store
from gold.tokens.aligner import Aligner
from gold.tokens.chat import QUESTION, plain_template
from gold.training.distiller import Pairing

# Rates below these move a model too little to measure.
_LEAST_RATE, _LEAST_ADAPTER_RATE = 1e-6, 1e-5


def advise_on_run(
    specs: Sequence[TeacherSpec], pairings: Sequence[Pairing], student: PreTrainedModel, data: Scan | None
) -> list[str]:
    """What holds for only some of several teachers names them."""
    about: dict[str, list[str | None]] = {}
    for spec, (criterion, teacher, id) in zip(specs, pairings, strict=True):
        advice = _advise(spec.args, criterion, student, data) if data else []
        for message in advice + _advise_on_teacher(spec.args, criterion, teacher, spec.store):
            about.setdefault(message, []).append(id)
    messages = [
        message if len(ids) == len(specs) else f"teacher {' and '.join(map(repr, ids))}: {message}"
        for message, ids in about.items()
    ]
    remedies = {
        "teacher_id": "there is only one teacher",
        "privileged_context": "use_privileged_context is off",
    }
    if data and not all(spec.is_bare_store for spec in specs):
        messages += [
            f"the column {name!r} does nothing, since {remedies[name]}" for name in sorted(data.unread)
        ]
    return messages


def advise_on_weights(args: GOLDConfig, data: Scan | None) -> list[str]:
    if args.teacher_weights is None or data is None or data.unassigned:
        return []
    return [
        "teacher_weights does nothing, since every row has a teacher_id, as a store's rows do. To weigh "
        "such rows, give them a column 'weight'"
    ]


def advise_on_tools(pairings: Sequence[Pairing], toolbox: Toolbox) -> list[str]:
    tools = next(filter(None, toolbox.schemas.by_environment.values()), None)
    sides = {"student": pairings[0].criterion.aligner.student}
    sides |= {
        "teacher" if id is None else f"teacher {id!r}": criterion.aligner.teacher
        for criterion, _, id in pairings
    }
    return [
        f"the chat template of the {role} does not show it the tools. Unless it knows them already, describe "
        'them in a system prompt. A call is a line such as {"name": "add", "arguments": {"a": 1}}'
        for role, side in sides.items()
        if tools
        and tools[0]["function"]["name"] not in Template(side.tokenizer).write([QUESTION], {"tools": tools})
    ]


def _advise(args: GOLDConfig, criterion: Criterion, student: PreTrainedModel, data: Scan) -> list[str]:
    advice = []
    has_adapter = hasattr(student, "peft_config")
    if args.learning_rate < (_LEAST_ADAPTER_RATE if has_adapter else _LEAST_RATE):
        advice.append(
            f"learning_rate={args.learning_rate:g} is too small to move the student. Unless defaults is "
            "'trl', gold chooses a rate where none is set"
        )
    is_read_like_trl = args.defaults == "trl" and args.chat_prompts is None
    if data.raw_prompts and is_read_like_trl and (chat_model := _chat_model(criterion.aligner)):
        advice.append(
            f"{data.raw_prompts:,} prompts of {data.name} are raw text, but the {chat_model} has a chat "
            "template, and may answer badly without it. Set chat_prompts=True to read them as a user's turn, "
            "or False to keep them raw"
        )
    if args.lmbda_warmup_steps >= args.max_steps > 0:
        advice.append(f"lmbda_warmup_steps={args.lmbda_warmup_steps:g} leaves no step to be on-policy")
    if criterion.objective == "uld" and not args.uld_crossentropy_weight:
        advice.append(
            "uld compares sorted probabilities, so nothing tells the student which token is right. "
            "Set uld_crossentropy_weight=1, or use objective='prefix'"
        )
    if criterion.objective == "hybrid" and (numbers := _unmatched_numbers(criterion)):
        advice.append(
            f"{len(numbers):,} tokens for numbers, such as {numbers[0]!r}, have no match in the other "
            "vocabulary. hybrid compares them only by rank, which spoils arithmetic. Use objective='prefix'"
        )
    if data.unanswered and not data.completions and args.has_off_policy_steps and args.seq_kd is False:
        advice.append(
            f"no row of {data.name} has a completion, so the student samples on every step, whatever "
            "lmbda is. If the rows have answers, name their column with dataset_completion_field. "
            "For the teacher to write them, leave seq_kd unset"
        )
    return advice + _about_reasoning(args, criterion.aligner, data)


def advise_on_sampling(args: GOLDConfig, pairings: Sequence[Pairing], lacks_answers: bool) -> list[str]:
    """Names the options of sampling that are set in a run which never samples."""
    if args.can_sample or (lacks_answers and not args.teacher_fills_in):
        return []
    is_in_loss = any(pairing.criterion.objective == "jsd" for pairing in pairings)
    unused = changed(args, ["top_p", "top_k"] if is_in_loss else ["temperature", "top_p", "top_k"])
    if not unused:
        return []
    return [
        f"no model samples in this run, so nothing reads {', '.join(unused)}. For the teacher's samples "
        "set seq_kd, and for the student's lmbda"
    ]


def _advise_on_teacher(
    args: GOLDConfig, criterion: Criterion, teacher: Teacher, store: TeacherInfo | None
) -> list[str]:
    advice, context = [], teacher.profile.context_length
    if teacher.is_remote and context and context + 1 < (args.max_length or 0):
        advice.append(
            f"the teacher's server reads only {context} tokens, so rows are cut there and not at "
            f"max_length={args.max_length}. Raise its --max-model-len, or lower max_length"
        )
    name = "temperature" if criterion.objective == "jsd" else "uld_teacher_temperature"
    if (teacher.is_remote or store or args.teacher_top_k) and getattr(args, name) > 1:
        advice.append(
            f"{name} above 1 gives weight to the teacher's tail, of which a top k knows only the total"
        )
    if store and store.top_k and not wrote_store(teacher, store):
        live = teacher.describe()["name"]
        advice.append(f"the store's rows teach as {store.name!r} did then, and only samples go to {live!r}")
    if store and store.top_k and (args.teacher_top_k or 0) > store.top_k:
        advice.append(f"the store has only the top {store.top_k}, though teacher_top_k={args.teacher_top_k}")
    if store and args.has_teacher_context and not args.has_context_of(store.context):
        advice.append(
            "a store's scores stay as they were made, so only a live teacher reads this run's context"
        )
    if store and (
        unused := changed(
            args,
            [
                entry.name
                for entry in fields(ColumnOptions)
                if entry.name not in (*CONTEXT_OPTIONS, "image_folder", "fetch_images")
            ],
        )
    ):
        advice.append(f"a store's rows are read as they were written, whatever {unused[0]} is")
    return advice


def _about_reasoning(args: GOLDConfig, aligner: Aligner, data: Scan) -> list[str]:
    """What happens where a model has no form for reasoning, unless the user has chosen."""
    lacking = [side.role for side in (aligner.student, aligner.teacher) if not side.turn.reasoning.is_own]
    if args.reasoning or not (lacking and data.conversations):
        return []
    cause = f"the chat template of the {' and of the '.join(lacking)} has no form for reasoning"
    teacher_writes = args.seq_kd or (args.teacher_fills_in and data.unanswered and args.has_off_policy_steps)
    if (
        data.reasoned
        or (teacher_writes and lacking == ["student"])
        or (args.can_sample and lacking == ["teacher"])
    ):
        caveat = ", and a teacher that never writes one will teach the student not to" * (
            "teacher" in lacking
        )
        return [
            f"{cause}, so it reads any as a <think> block in the text{caveat}. "
            "Set reasoning='drop' to teach only the answers, or 'keep' to go on without this warning"
        ]
    if args.can_sample and lacking == ["student"]:
        return [
            f"{cause}, so the student is taught to answer at once, though the teacher can reason. Set "
            "reasoning='keep' to teach it a <think> block, or 'drop' to go on without this warning"
        ]
    return []


def _chat_model(aligner: Aligner) -> str | None:
    templates = {side.role: side.tokenizer.chat_template for side in (aligner.teacher, aligner.student)}
    plain = None, "", plain_template(aligner.student.tokenizer)
    return next((role for role, template in templates.items() if template not in plain), None)


def _unmatched_numbers(criterion: Criterion) -> list[str]:
    def numbers(core: Any) -> set[bytes]:
        return {text for text in map(core.token_bytes, range(len(core))) if text.strip().isdigit()}

    unmatched = numbers(criterion.aligner.student.core) ^ numbers(criterion.aligner.teacher.core)
    return [
        text.decode()
        for text in sorted(unmatched, key=lambda text: (len(text), text))
        if len(text.strip()) > 1
    ]
