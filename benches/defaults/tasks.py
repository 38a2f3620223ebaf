"""The scored tasks and two more. The defaults were worked out without `stock`."""

import json
import random
import re
from pathlib import Path

from scored.tasks import Row, Task, generated_task, load_task

_CITIES = """Paris Rome Tokyo Cairo Lima Oslo Berlin Madrid Delhi Sydney Boston Vienna Dublin Lisbon Athens
Prague Seoul Toronto Chicago Nairobi""".split()  # noqa: SIM905
_DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
_WAYS = {
    "air": ["Fly", "Book a flight"],
    "rail": ["Take the train", "Get a railway ticket"],
    "road": ["Drive", "Go by car"],
}
_PARTIES = {
    1: ["alone", "by myself"],
    2: ["with my wife", "as a couple"],
    3: ["with two friends"],
    4: ["as a family of four"],
}
_GOODS = "chair lamp table rug mug kettle towel pillow clock mirror basket candle bowl jacket hat".split()  # noqa: SIM905
_COLOURS = ["red", "blue", "green", "white", "black", "grey", "yellow", "brown"]
_MOVES = {
    "+": ["we bought {}", "{} arrived", "a customer returned {}"],
    "-": ["we sold {}", "{} were stolen", "a courier took {} away"],
}

_RESTAURANTS = [
    *("Marigold", "The Copper Kettle", "Osteria Nove", "The Heron", "Saffron House", "Bramleys"),
    *("The Old Forge", "Juniper", "Harbour Lights", "The Lantern", "Kintaro", "Fig and Thistle"),
]
_OTHER_THINGS = ["turbines", "parrots", "contracts", "lenses", "glaciers", "players", "pumps", "paintings"]
_OTHER_FIELDS = ["torque", "wingspan", "margin", "aperture", "thickness", "stamina", "pressure", "value"]


def load(name: str, e2e_folder: Path) -> Task:
    if name == "trips":
        return generated_task(name, _trip, share_of_fields, 24)
    if name == "stock":
        return generated_task(name, _stock_note, share_of_fields, 32)
    return load_task(name, e2e_folder)


def shifted(task: Task) -> list[Row]:
    """A scored task's test rows, with names, years or things that neither model was trained on."""
    generator, rows = random.Random(0), []
    for row in task.splits["test"]:
        if task.name == "json":
            old = [json.loads(row["completion"]).get("name", "")]
            new = [generator.choice(_RESTAURANTS)]
        elif task.name == "numbers":
            old = ["Pay", row["completion"][:4]]
            new = [generator.choice(["Send", "Transfer"]), str(generator.randint(2030, 2060))]
        else:
            old = [
                *re.findall(r"def f\((\w+)", row["completion"]),
                *re.findall(r"x\.(\w+)", row["completion"]),
            ]
            new = [generator.choice(_OTHER_THINGS), *generator.sample(_OTHER_FIELDS, len(old) - 1)]
        # A description need not spell its restaurant's name as the answer does.
        if all(old) and all(word in row["prompt"] for word in old):
            changes = dict(zip(old, new, strict=True))
            pattern = re.compile(rf"\b({'|'.join(map(re.escape, changes))})\b")
            rows.append(
                {
                    name: pattern.sub(lambda found, new=changes: new[found[0]], text)
                    for name, text in row.items()
                }
            )
    return rows


def _trip(generator: random.Random) -> Row:
    """A request from model-written templates, and the booking that it asks for."""
    pick = generator.choice
    (start, end), day, way, party = (
        generator.sample(_CITIES, 2),
        pick(_DAYS),
        pick(list(_WAYS)),
        pick(list(_PARTIES)),
    )
    parts = [f"from {start}", f"to {end}", f"on {day}", pick(_PARTIES[party])]
    generator.shuffle(parts)
    return {
        "prompt": f"{pick(_WAYS[way])} {' '.join(parts)}\n",
        "completion": f"{way} | {start} | {end} | {day} | {party}",
    }


def _stock_note(generator: random.Random) -> Row:
    """A note from model-written templates, and the one to three changes of stock that it reports."""
    clauses, changes = [], []
    for thing in generator.sample(_GOODS, generator.randint(1, 3)):
        sign, colour, count = generator.choice("+-"), generator.choice(_COLOURS), generator.randint(2, 60)
        clauses.append(generator.choice(_MOVES[sign]).format(f"{count} {colour} {thing}s"))
        changes.append(f"{thing}/{colour} {sign}{count}")
    opening = generator.choice(["Today", "This morning", "Last week", "As usual,"])
    return {"prompt": f"{opening} {' and '.join(clauses)}.\n", "completion": " | ".join(changes)}


def share_of_fields(answer: str, right: str) -> float:
    found, wanted = answer.split(" | "), right.split(" | ")
    return sum(given == own for given, own in zip(found, wanted, strict=False)) / max(len(found), len(wanted))
