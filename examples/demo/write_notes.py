"""Writes notes.csv: a short note about a made-up person, a question on it, and the answer.

prompts.csv, for the tutorial, has the first of those questions and no answers.
"""

import csv
import random
from pathlib import Path

NAMES = "Tom Anna Omar Lucy Ivan Maria Ken Sara Paul Nina Leo Emma Raj Mia Sam Julia Ben Rosa Ali Kate"
FACTS = {
    "Where does {} live?": (
        "lives in {}",
        "Paris Rome Tokyo Cairo Lima Oslo Berlin Madrid Delhi Sydney Boston Vienna",
    ),
    "What does {} drive?": ("drives a {}", "bus truck van taxi tractor jeep train Ford Toyota Honda"),
    "What does {} play?": ("plays {}", "chess tennis golf football poker hockey cricket rugby piano guitar"),
    "What does {} teach?": ("teaches {}", "history physics music French biology art math Latin law drama"),
    "What does {} grow?": ("grows {}", "roses beans apples rice corn tomatoes grapes lemons onions wheat"),
}

generator, rows = random.Random(0), {}
while len(rows) < 448:
    name, asked = generator.choice(NAMES.split()), generator.sample(list(FACTS), 3)
    facts = [FACTS[question][0].format(generator.choice(FACTS[question][1].split())) for question in asked]
    which = generator.randrange(3)
    note = f"{name} {facts[0]}, {facts[1]} and {facts[2]}."
    rows[f"Answer in one short sentence. Note: {note} {asked[which].format(name)}"] = (
        f"{name} {facts[which]}."
    )
with Path(__file__).with_name("notes.csv").open("w", newline="", encoding="utf-8") as file:
    csv.writer(file, lineterminator="\n").writerows([("question", "answer"), *rows.items()])
with Path(__file__).with_name("prompts.csv").open("w", newline="", encoding="utf-8") as file:
    csv.writer(file, lineterminator="\n").writerows([question] for question in ["Prompt", *list(rows)[:80]])
