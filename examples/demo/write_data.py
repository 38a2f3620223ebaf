"""Writes the demo's data: short questions, each answered by the demo's teacher."""

import json
import random
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT_TOPICS = 12
TOPICS = """a volcano, a glacier, a rainbow, a desert, a river, a forest, an island, a cloud, a comet,
a planet, a galaxy, an eclipse, a tide, a hurricane, an earthquake, a fossil, a magnet, a battery,
a telescope, a microscope, a compass, a thermometer, a bicycle, a bridge, a lighthouse, a windmill,
a submarine, a satellite, a camera, a piano, a violin, a drum, a poem, a novel, a library, a museum,
a map, a calendar, a dictionary, a recipe, a bakery, a farm, a garden, a beehive, a whale, an owl,
a penguin, a spider, a camel, a dolphin, a cactus, an oak tree, a mushroom, a seed, a cell, a vaccine,
a muscle, a vitamin, a triangle, a fraction, a prime number, an average, an algorithm, a database,
a compiler, a password, a spreadsheet, a robot, a budget, a loan, a tax, an election, a contract,
a passport, a marathon, a chess opening, a harbour, a canal, a castle, a pyramid"""
QUESTIONS = [
    "What is {}? Answer in one sentence.",
    "Explain {} to a child in two sentences.",
    "Give one short fact about {}.",
    "In a sentence or two, why does {} matter?",
    "Write a short sentence that mentions {}.",
]


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(TEACHER, padding_side="left")
    teacher = AutoModelForCausalLM.from_pretrained(TEACHER, dtype=torch.float32)
    topics = [topic.strip() for topic in TOPICS.split(",")]
    random.Random(0).shuffle(topics)
    for split, chosen in {"test": topics[:HELD_OUT_TOPICS], "train": topics[HELD_OUT_TOPICS:]}.items():
        chats = [[{"role": "user", "content": form.format(topic)}] for topic in chosen for form in QUESTIONS]
        with (Path(__file__).parent / "data" / f"{split}.jsonl").open("w", encoding="utf-8") as file:
            for start in range(0, len(chats), 50):
                batch = chats[start : start + 50]
                prompts = tokenizer.apply_chat_template(
                    batch, add_generation_prompt=True, padding=True, return_tensors="pt"
                )
                answers = teacher.generate(**prompts, max_new_tokens=64)[:, prompts["input_ids"].shape[1] :]
                for chat, answer in zip(batch, answers, strict=True):
                    if tokenizer.eos_token_id in answer:
                        text = tokenizer.decode(answer, skip_special_tokens=True)
                        print(
                            json.dumps({"messages": [*chat, {"role": "assistant", "content": text}]}),
                            file=file,
                        )


if __name__ == "__main__":
    main()
