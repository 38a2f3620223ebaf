"""Countdown: reach a target from given numbers with + - * /, using each exactly once.

Run it to write problems as JSONL. `solves` is the reward function.
"""

import argparse
import ast
import json
import operator
import random
import re
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
QUESTION = (
    "Using each of the numbers {numbers} once, and + - * / and brackets, write an expression that equals "
    "{target}. Put it between <answer> and </answer>."
)
LONGEST_EXPRESSION = 200


def evaluate(expression: str) -> tuple[Fraction, list[int]]:
    """Its exact value and the numbers in it. It runs no code, and raises for anything but arithmetic."""

    def walk(node: ast.expr) -> tuple[Fraction, list[int]]:
        match node:
            case ast.Constant(int(number)) if not isinstance(number, bool):
                return Fraction(number), [number]
            case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
                (first, firsts), (second, seconds) = walk(left), walk(right)
                return OPERATORS[type(sign)](first, second), firsts + seconds
        raise ValueError("not arithmetic")

    if len(expression) > LONGEST_EXPRESSION or not re.fullmatch(r"[0-9+\-*/()\s]+", expression):
        raise ValueError("not arithmetic")
    return walk(ast.parse(" ".join(expression.split()), mode="eval").body)


def is_solution(text: str, numbers: list[int], target: int) -> bool:
    """Judges the last answer in `text`, which may end with an equals sign and its result."""
    if not (answers := re.findall(r"<answer>(.*?)</answer>", text, re.DOTALL)):
        return False
    try:
        value, used = evaluate(answers[-1].partition("=")[0])
    except (ValueError, SyntaxError, ZeroDivisionError):
        return False
    return value == target and sorted(used) == sorted(numbers)


def solves(completions: list[Any], nums: list[Any], target: list[Any], **_: Any) -> list[float]:
    texts = (each if isinstance(each, str) else each[-1]["content"] for each in completions)
    # A CSV file's cells are text.
    numbers = (list(map(int, re.findall(r"\d+", str(each)))) for each in nums)
    return [float(is_solution(*each)) for each in zip(texts, numbers, map(int, target), strict=True)]


def problems(count: int, size: int, largest: int, seed: int) -> Iterator[dict[str, Any]]:
    """Distinct problems, each made from a solution, which is its completion."""
    generator, seen = random.Random(seed), set()
    for _ in range(1000 * count):
        numbers = [generator.randint(1, largest) for _ in range(size)]
        parts = list(map(str, generator.sample(numbers, size)))
        while len(parts) > 1:
            at = generator.randrange(len(parts) - 1)
            parts[at : at + 2] = [f"({parts[at]} {generator.choice('+-*/')} {parts[at + 1]})"]
        try:
            value = evaluate(solution := parts[0][1:-1])[0]
        except ZeroDivisionError:
            continue
        if value.denominator == 1 and 0 < value <= 100 and (key := (value, *sorted(numbers))) not in seen:
            seen.add(key)
            asked = QUESTION.format(numbers=numbers, target=value)
            yield {
                "question": asked,
                "answer": f"<answer>{solution}</answer>",
                "nums": numbers,
                "target": int(value),
            }
        if len(seen) == count:
            return
    raise ValueError(f"there are too few such problems: only {len(seen)} were found")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--size", type=int, default=3, choices=range(2, 7), help="numbers in a problem")
    parser.add_argument("--largest", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rows = list(problems(args.rows, args.size, args.largest, args.seed))
    args.file.write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
