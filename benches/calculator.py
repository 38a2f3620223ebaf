"""Does a student learn to use a calculator from a teacher with another tokenizer and another call format?

The teacher is SmolLM2-135M-Instruct, tuned to call in tags, as Qwen does. The student is pythia-70m, whose
template writes a call as bare JSON, as Llama does. It is given questions and no answers.
"""

import argparse
import random
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import methods
import torch
from common import STUDENT, TEACHER, print_table
from sweep import Scores, remembered
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback, set_seed

from gold import Aligner, GOLDCollator, GOLDConfig, GOLDTrainer
from gold.models.cpu_matmul import onednn_products
from gold.tokens.calls import tool_call

HELD_OUT = 48
# The real templates spell out the tool's whole schema, which would take most of a small machine's time.
_TEMPLATE = (
    "{% if tools %}Tools: {{ tools | map(attribute='function.name') | join(', ') }}\n{% endif %}"
    "{% for m in messages %}OPENING{{ m.content }}{% for c in m.tool_calls or [] %}CALL{% endfor %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}PROMPT{% endif %}"
)
_CALL = '{"name": "{{ c.function.name }}", "KEY": {{ c.function.arguments | tojson }}}'
TEMPLATES = {
    TEACHER: {
        "OPENING": "<|im_start|>{{ m.role + '\\n' }}",
        "CALL": "<tool_call>" + _CALL.replace("KEY", "arguments") + "</tool_call>",
        "PROMPT": "<|im_start|>{{ 'assistant\\n' }}",
    },
    STUDENT: {
        "OPENING": "{{ m.role + ':\\n' }}",
        "CALL": _CALL.replace("KEY", "parameters"),
        "PROMPT": "{{ 'assistant:\\n' }}",
    },
}


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: One number.
        b: The other.
    """
    return int(a) * int(b)


def problems() -> list[dict[str, Any]]:
    pairs = random.Random(0).sample([(a, b) for a in range(12, 100) for b in range(12, 100)], 3000)
    return [{"question": f"What is {a} times {b}?", "a": a, "b": b} for a, b in pairs]


def load(name: str) -> tuple[Any, Any]:
    tokenizer, template = AutoTokenizer.from_pretrained(name), _TEMPLATE
    for place, text in TEMPLATES[name].items():
        template = template.replace(place, text)
    tokenizer.chat_template = template
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), tokenizer


def is_right(completions: list[str], rows: list[Any]) -> dict[str, float]:
    print(
        *(f"  {row['question']} {text!r}" for row, text in list(zip(rows, completions, strict=True))[:3]),
        sep="\n",
    )
    right = [
        text.strip() == f"It is {row['a'] * row['b']}." for text, row in zip(completions, rows, strict=True)
    ]
    return {"right": 100 * sum(right) / len(right)}


def make_trainer(model: Any, tokenizer: Any, folder: Path, tools: Any, **options: Any) -> GOLDTrainer:
    args = GOLDConfig(
        str(folder / "student"),
        defaults="trl",
        max_completion_length=64,
        per_device_eval_batch_size=HELD_OUT,
        gradient_checkpointing=False,
        save_strategy="no",
        disable_tqdm=True,
        **options,
    )
    rows = problems()
    return GOLDTrainer(
        model,
        args=args,
        train_dataset=rows[HELD_OUT:],
        eval_dataset=rows[:HELD_OUT],
        processing_class=tokenizer,
        score_completions=is_right,
        tools=tools,
    )


def tune_teacher(folder: Path) -> Scores:
    set_seed(0)
    (model, tokenizer), rows = load(TEACHER), []
    for row in problems()[HELD_OUT:]:
        product, numbers = str(row["a"] * row["b"]), {"a": row["a"], "b": row["b"]}
        turns = [
            {"role": "user", "content": row["question"]},
            {"role": "assistant", "content": "", "tool_calls": [tool_call("multiply", numbers)]},
            {"role": "tool", "content": product},
            {"role": "assistant", "content": f"It is {product}."},
        ]
        rows.append({"messages": turns, "tools": [{"type": "function", "function": {"name": "multiply"}}]})
    schedule = {"learning_rate": 3e-4, "max_steps": 24, "per_device_train_batch_size": 4}
    with onednn_products():
        methods.train(
            "fine-tuning", model, None, GOLDCollator(Aligner(tokenizer, tokenizer)), rows, schedule, {}
        )
    for part in (model, tokenizer):
        part.save_pretrained(folder / "teacher")
    trainer = make_trainer(model, tokenizer, folder, multiply, teacher_model_kind="live")
    return {"with": trainer.evaluate()["eval_right"]}


def teach(folder: Path, steps: int, warm: int, seed: int, by_token: bool) -> Scores:
    """The teacher's own loops come first, since only they can teach the frame of a call."""
    model, tokenizer = load(STUDENT)
    options = {"teacher_model_name_or_path": str(folder / "teacher"), "learning_rate": 5e-5, "lmbda": 1.0}
    options |= {"seq_kd": True, "lmbda_warmup_steps": warm, "per_device_train_batch_size": 8, "seed": seed}
    trainer, scores = make_trainer(model, tokenizer, folder, multiply, max_steps=steps, **options), {}
    # Without this, on-policy steps compare two call formats as they would any text.
    trainer._run.step.distiller._has_tools = not by_token

    class AfterWarming(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_evaluate = state.global_step == warm

    trainer.add_callback(AfterWarming())
    trainer.train()
    scores["warm"] = next(log["eval_right"] for log in trainer.state.log_history if "eval_right" in log)
    scores["with"] = trainer.evaluate()["eval_right"]
    return scores


def fine_tune_without(folder: Path, steps: int) -> Scores:
    """The same student, steps and questions, with the right answers and no tool."""
    model, tokenizer = load(STUDENT)
    rows = [{**row, "answer": f"It is {row['a'] * row['b']}."} for row in problems()[HELD_OUT:]]
    schedule = {"learning_rate": 1e-4, "max_steps": steps, "per_device_train_batch_size": 8}
    with onednn_products():
        methods.train(
            "fine-tuning", model, None, GOLDCollator(Aligner(tokenizer, tokenizer)), rows, schedule, {}
        )
    return {
        "without": make_trainer(model, tokenizer, folder, None, teacher_model_kind="live").evaluate()[
            "eval_right"
        ]
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--folder", type=Path, default=Path("runs/calculator"), help="Keeps what is finished."
    )
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--warm", type=int, default=20, help="The first steps, on the teacher's samples.")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "the student is its own teacher|learning_rate=1e-07")
    teacher = remembered(args.folder / "teacher.json", lambda: tune_teacher(args.folder))
    alone = remembered(args.folder / "without.json", lambda: fine_tune_without(args.folder, args.steps))

    def students(name: str, by_token: bool) -> list[Scores]:
        run = partial(teach, args.folder, args.steps, args.warm, by_token=by_token)
        return [
            remembered(args.folder / f"{name}-{seed}.json", partial(run, seed)) for seed in range(args.seeds)
        ]

    taught, by_token = students("student", False), students("by-token", True)
    table = {
        "the teacher, with the tool": [teacher["with"]],
        f"the student after {args.warm} steps on the teacher's samples": [run["warm"] for run in taught],
        f"after {args.steps - args.warm} more on its own": [run["with"] for run in taught],
        "the same, with the two formats compared token by token": [run["with"] for run in by_token],
        "the student fine-tuned on the right answers, with no tool": [alone["without"]],
    }
    rows = [[name, ", ".join(f"{score:.0f}" for score in scores)] for name, scores in table.items()]
    print_table("Products of two-digit numbers", ["model", "% correct, by seed"], rows)


if __name__ == "__main__":
    main()
