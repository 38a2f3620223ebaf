"""Derives students from SmolLM2-135M-Instruct, and heals them with gold's own recipe and by fine-tuning.

Every finished run is added to benches/results/derived.jsonl, and is not made again. Several copies of this
script can share the work, once the first has had the source write its texts.
"""

import argparse
import json
import math
import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from common import STUDENT, TEACHER, hardware, median_seconds, print_table
from defaults.teachers import fast_products
from torch.nn.functional import cross_entropy, normalize
from transformers import AutoModelForCausalLM, AutoTokenizer

import gold

RESULTS = Path(__file__).parent / "results/derived.jsonl"
CASES = {
    "tokenizer": {"tokenizer": "openai-community/gpt2"},
    "layers": {"num_layers": 24},
    "mlps": {"intermediate_size": 1120},
    "hindi": {"add_tokens": 64},
    "draft": {"tokenizer": TEACHER},
}
STARTS = ("mean", "matching-pursuit", "no-donor")
"""Other ways to start the new rows of the case `tokenizer`."""
METHODS = ("derived", "gold", "fine-tuning", *STARTS)
RATES, SWEEP_STEPS = (3e-5, 1e-4, 3e-4), 24
Rows = list[dict[str, str]]


def read(path: Path) -> list[Any]:
    return list(map(json.loads, path.read_text("utf-8").splitlines()))


def load(name: str | Path, dtype: torch.dtype = torch.float32) -> tuple[Any, Any]:
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype), AutoTokenizer.from_pretrained(name)


def prompt_ids(tokenizer: Any, question: str) -> list[int]:
    """A document has no question, and begins after the token that ends one."""
    if not question:
        return [tokenizer.convert_tokens_to_ids("<|endoftext|>")]
    turns = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)


class Data:
    """The rows that are measured on. No student is fitted to any of them, or healed on it."""

    def __init__(self, source: Path, folder: Path) -> None:
        self._source, self._folder = source, folder

    def maths(self, split: str, count: int) -> Rows:
        """The source's own answers to GSM8K questions, sampled as in real_pair.py."""
        path = self._folder / f"maths-{split}.json"
        if not path.exists():
            model, tokenizer = load(TEACHER, torch.bfloat16)
            rows = read(self._source / f"gsm8k-{split}.jsonl")
            questions = [row["question"] for row in rows if len(row["question"]) <= 200][:count]
            ids = {"input_ids": [prompt_ids(tokenizer, question) for question in questions]}
            prompts = tokenizer.pad(ids, padding_side="left", return_tensors="pt")
            torch.manual_seed(0)
            sampled = model.generate(**prompts, do_sample=True, temperature=0.9, top_k=50, max_new_tokens=80)
            answers = tokenizer.batch_decode(
                sampled[:, prompts.input_ids.shape[1] :], skip_special_tokens=True
            )
            pairs = zip(questions, answers, strict=True)
            path.write_text(json.dumps([{"question": question, "answer": text} for question, text in pairs]))
        return json.loads(path.read_text())

    def instructions(self, part: slice) -> Rows:
        """People's answers to varied tasks."""
        rows = [
            {"question": f"{row['instruction']}\n\n{row['input']}".strip(), "answer": row["output"]}
            for row in read(self._source / "instructions.jsonl")
        ]
        random.Random(0).shuffle(rows)
        return [row for row in rows[part] if len(row["question"] + row["answer"]) < 900]

    def hindi(self, is_test: bool) -> list[str]:
        """The paragraphs of every third passage, or else of the others."""
        passages = [row["text"] for row in read(self._source / "multilingual.jsonl") if row["kind"] == "hi"]
        own = [text for number, text in enumerate(passages) if (number % 3 == 0) == is_test]
        return [paragraph for text in own for paragraph in text.split("\n\n") if paragraph.strip()]

    def validation(self) -> dict[str, Rows]:
        return {"text": self.instructions(slice(64)), "maths": self.maths("train", 40)}

    def test(self, case: str) -> dict[str, Rows]:
        sets = {"text": self.instructions(slice(64, 192)), "maths": self.maths("test", 64)}
        if case in ("hindi", "source"):
            sets["hindi"] = [{"question": "", "answer": text} for text in self.hindi(is_test=True)]
        return sets


@torch.no_grad()
def measure(name: str | Path, sets: dict[str, Rows]) -> dict[str, float]:
    """Bits per byte of each set, and its tokens. In plain torch, so that gold does not mark its own work."""
    model, tokenizer = load(name)
    found = {"million parameters": round(model.num_parameters() / 1e6, 1)}
    for title, rows in sets.items():
        nats = tokens = 0
        for row in rows:
            prompt = prompt_ids(tokenizer, row["question"])
            answer = tokenizer(row["answer"], add_special_tokens=False).input_ids
            with fast_products():
                logits = model(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits
            nats += cross_entropy(logits[0], torch.tensor(answer), reduction="sum").item()
            tokens += len(answer)
        size = sum(len(row["answer"].encode()) for row in rows)
        found |= {title: round(nats / math.log(2) / size, 4), f"{title} tokens": tokens}
    return found


@torch.no_grad()
def measure_draft(name: Path, sets: dict[str, Rows]) -> dict[str, float]:
    """`gold eval`'s acceptance rate, and how many times as fast transformers generates with the draft."""
    (draft, _), (target, tokenizer), found = load(name), load(TEACHER), {}
    for title, rows in sets.items():
        questions = [{"question": row["question"]} for row in rows[:32]]
        report = gold.evaluate(name, questions, TEACHER, max_completion_length=48, batch_size=32)
        found[f"{title} acceptance"] = round(report.as_json()["acceptance_rate"], 3)
        prompts = [torch.tensor([prompt_ids(tokenizer, row["question"])]) for row in rows[:3]]

        def write(assistant: Any, prompts: list[torch.Tensor] = prompts) -> None:
            for ids in prompts:
                target.generate(ids, assistant_model=assistant, do_sample=False, max_new_tokens=48)

        seconds = median_seconds({"alone": partial(write, None), "assisted": partial(write, draft)}, 1)
        found[f"{title} speed-up"] = round(seconds["alone"] / seconds["assisted"], 2)
    return found


def matching_pursuit(
    queries: torch.Tensor, anchors: torch.Tensor, rows: torch.Tensor, k: int = 16
) -> torch.Tensor:
    """Writes each of a donor's `queries` as a mix of k `anchors`, and returns that mix of their `rows`."""
    directions, mixes = normalize(anchors, dim=1).bfloat16(), []
    for part in queries.split(1024):
        rest, chosen = part, torch.empty(len(part), 0, dtype=torch.long)
        for _ in range(k):
            nearness = (rest.bfloat16() @ directions.T).abs().scatter(1, chosen, 0)
            chosen = torch.cat([chosen, nearness.argmax(dim=1, keepdim=True)], dim=1)
            basis = anchors[chosen]
            shares = torch.linalg.solve(basis @ basis.mT, basis @ part[..., None]).mT
            rest = part - (shares @ basis)[:, 0]
        mixes.append((shares @ rows[chosen])[:, 0])
    return torch.cat(mixes)


def remembered(key: dict[str, Any], compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    for result in read(RESULTS) if RESULTS.exists() else ():
        if key.items() <= result.items():
            return result
    result = key | compute() | {"hardware": hardware()}
    with RESULTS.open("a") as file:
        print(json.dumps(result), file=file)
    return result


class Bench:
    def __init__(self, data: Data, folder: Path) -> None:
        self._data, self._folder = data, folder

    def rows(self, case: str) -> list[Any]:
        """What a case is fitted to and healed on: Hindi, or else the texts that the source wrote."""
        if case == "hindi":
            return [{"text": text} for text in self._data.hindi(is_test=False)]
        return read(self.derived("tokenizer") / "gold_texts.jsonl")

    def derived(self, case: str) -> Path:
        folder = self._folder / case
        if not folder.exists():
            start, rows = time.process_time(), None if case == "tokenizer" else self.rows(case)
            print(gold.derive(STUDENT if case == "draft" else TEACHER, folder, rows, **CASES[case]))
            folder.with_suffix(".seconds").write_text(f"{time.process_time() - start:.0f}")
        return folder

    @torch.no_grad()
    def started_by(self, start: str) -> Path:
        """Returns the folder of the student with GPT-2's tokenizer, with another start for its new rows."""
        folder, donor_name = self._folder / start, CASES["tokenizer"]["tokenizer"]
        if start == "no-donor":
            AutoTokenizer.from_pretrained(donor_name).save_pretrained(self._folder / "gpt2")
            gold.derive(TEACHER, folder, self.rows("tokenizer"), tokenizer=self._folder / "gpt2")
            return folder
        (model, tokenizer), (source, own) = load(self.derived("tokenizer")), load(TEACHER)
        new = json.loads((self.derived("tokenizer") / "gold_derived.json").read_text())["new_ids"]
        rows = model.get_input_embeddings().weight
        if start == "mean":
            for id, token in zip(new, tokenizer.convert_ids_to_tokens(new), strict=True):
                pieces = [piece.id for piece in own.backend_tokenizer.model.tokenize(token)] or [0]
                rows[id] = source.get_input_embeddings().weight[pieces].mean(dim=0)
        else:
            donor = load(donor_name)[0].get_input_embeddings().weight
            shared = sorted(set(range(len(donor))) - set(new))
            rows[new] = matching_pursuit(donor[new], donor[shared], rows[shared])
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return folder

    def heal(self, case: str, name: str, **options: Any) -> tuple[Path, dict[str, Any]]:
        """Returns the healed student's folder, and what its run took."""
        folder = self._folder / f"{case}-{name}"
        # These only save time: nothing is evaluated or saved on the way.
        options |= {"bf16": True, "dataset_test_size": 0, "save_strategy": "no", "disable_tqdm": True}
        if case == "draft":
            # As many as the others take. gold would choose three times that.
            options["max_steps"] = 256
        student, rows, start = str(self.derived(case)), self.rows(case), time.process_time()
        trainer = gold.GOLDTrainer(
            student, TEACHER, gold.GOLDConfig(str(folder), **options), train_dataset=rows
        )
        trainer.train()
        trainer.save_model()
        seconds = round(time.process_time() - start)
        return folder, {
            "rate": trainer.args.learning_rate,
            "steps": trainer.state.global_step,
            "seconds": seconds,
        }

    def best_rate(self, case: str) -> float:
        """For fine-tuning: the one whose short run has the lowest product of its two validation scores."""

        def short_run(rate: float) -> dict[str, Any]:
            folder, cost = self.heal(
                case, "sweep", objective="sft", learning_rate=rate, max_steps=SWEEP_STEPS
            )
            return cost | measure(folder, self._data.validation())

        runs = [
            remembered({"case": case, "method": "sweep", "rate": rate}, partial(short_run, rate))
            for rate in RATES
        ]
        return min(runs, key=lambda run: run["text"] * run["maths"])["rate"]

    def run(self, case: str, method: str) -> dict[str, Any]:
        if method == "derived":
            folder = self.derived(case)
            cost = {"seconds": int(folder.with_suffix(".seconds").read_text())}
        elif method in STARTS:
            folder, cost = self.started_by(method), {}
        elif method == "fine-tuning":
            folder, cost = self.heal(case, method, objective="sft", learning_rate=self.best_rate(case))
        else:
            folder, cost = self.heal(case, method)
        return cost | (measure_draft if case == "draft" else measure)(folder, self._data.test(case))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, required=True, help="a folder with the files that the manual lists"
    )
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["derived", "gold"])
    parser.add_argument("--folder", type=Path, default=Path("runs/derived"), help="for the students")
    args = parser.parse_args()
    # The gradients of unlikely tokens underflow, which would slow the baseline down.
    torch.set_flush_denormal(True)
    args.folder.mkdir(parents=True, exist_ok=True)
    data = Data(args.data, args.folder)
    bench = Bench(data, args.folder)
    for case in args.cases:
        for method in args.methods:
            remembered({"case": case, "method": method}, partial(bench.run, case, method))
    remembered({"case": "source", "method": ""}, lambda: measure(TEACHER, data.test("source")))
    results = read(RESULTS)
    header = list(dict.fromkeys(name for result in results for name in result if name != "hardware"))
    print_table(
        "Derived students", header, [[str(result.get(name, "")) for name in header] for result in results]
    )


if __name__ == "__main__":
    main()
