"""Does SmolVLM learn to describe pictures from a teacher of text that reads only their captions?

Each picture is drawn here, and has one shape of one colour on one side. The teacher is SmolLM2-135M-Instruct.
"""

import argparse
import random
import re
from pathlib import Path
from typing import Any

from common import TEACHER
from peft import LoraConfig
from PIL import Image, ImageDraw

from gold import GOLDConfig, GOLDTrainer

STUDENT = "HuggingFaceTB/SmolVLM-256M-Instruct"
CHOICES = {
    "colour": ("red", "blue", "green", "yellow", "black", "purple"),
    "shape": ("circle", "square", "triangle"),
    "side": ("left", "right"),
}
SIZE, HELD_OUT = 256, 32
# A quarter of the usual pixels and no tiles, for a small machine.
_EDGE = {"longest_edge": SIZE}
PROCESSOR = {"do_image_splitting": False, "image_seq_len": 16, "size": _EDGE, "max_image_size": _EDGE}


def draw(generator: random.Random) -> dict[str, Any]:
    facts = {name: generator.choice(words) for name, words in CHOICES.items()}
    x = generator.randint(45, 75) + (SIZE // 2 + 8) * (facts["side"] == "right")
    y, radius = generator.randint(50, SIZE - 50), generator.randint(28, 42)
    pen = ImageDraw.Draw(image := Image.new("RGB", (SIZE, SIZE), "white"))
    if facts["shape"] == "circle":
        pen.circle((x, y), radius, facts["colour"])
    else:
        pen.regular_polygon((x, y, radius), 4 if facts["shape"] == "square" else 3, fill=facts["colour"])
    caption = "A {colour} {shape} is on the {side}.".format(**facts)
    return {
        "question": "What is in the picture, and on which side?",
        "image": image,
        "caption": caption,
        "facts": facts,
    }


def score(completions: list[str], rows: list[Any]) -> dict[str, float]:
    """A fact is right if the answer names it, and none of its alternatives."""
    print(
        *(f"  {row['caption']} {text!r}" for row, text in list(zip(rows, completions, strict=True))[:4]),
        sep="\n",
    )
    right = [
        {
            name: set(re.findall(r"\w+", text.lower())) & set(words) == {row["facts"][name]}
            for name, words in CHOICES.items()
        }
        for text, row in zip(completions, rows, strict=True)
    ]
    shares = {name: sum(each[name] for each in right) for name in CHOICES} | {
        "all": sum(all(each.values()) for each in right)
    }
    return {f"right_{name}": 100 * count / len(rows) for name, count in shares.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/pictures"))
    parser.add_argument("--steps", type=int, default=40)
    options, generator = parser.parse_args(), random.Random(0)
    rows = [draw(generator) for _ in range(HELD_OUT + 4 * options.steps)]
    args = GOLDConfig(
        str(options.folder),
        defaults="trl",
        use_privileged_context=True,
        privileged_context_column="caption",
        teacher_prompt_template='{prompt} Reply with exactly this sentence: "{privileged_context}"',
        processor_kwargs=PROCESSOR,
        seq_kd=True,
        lmbda=1.0,
        lmbda_warmup_steps=0.5,
        max_completion_length=16,
        learning_rate=1e-3,
        max_steps=options.steps,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=16,
        gradient_checkpointing=False,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = GOLDTrainer(
        STUDENT,
        TEACHER,
        args,
        train_dataset=rows[HELD_OUT:],
        eval_dataset=rows[:HELD_OUT],
        peft_config=LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"),
        score_completions=score,
    )
    for title, work in (("before", lambda: None), ("after", trainer.train)):
        work()
        print(
            title,
            {name: round(value) for name, value in trainer.evaluate().items() if "right_" in name},
            flush=True,
        )


if __name__ == "__main__":
    main()
