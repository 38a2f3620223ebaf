"""Stops a run whose answers are mostly cut off in their reasoning, since its student would never answer.

The answers are a store's, the data's or a live teacher's. `reasoning="keep_unfinished"` teaches them anyway.
"""

from gold.config import GOLDConfig
from gold.data.scan import Scan

_FEWEST_ANSWERS = 8
_OR_KEEP_THEM = "To teach them as they are, set reasoning='keep_unfinished'"


def _is_guarded(args: GOLDConfig) -> bool:
    return args.reasoning in (None, "keep")


def check_stored_answers(found: Scan, args: GOLDConfig) -> None:
    if 2 * found.unfinished_thoughts > len(found.usable) and args.teaches_data and _is_guarded(args):
        raise ValueError(
            f"{found.unfinished_thoughts:,} of the store's {len(found.usable):,} answers were cut off in "
            "their reasoning, so the student would hardly learn to answer. Repeat `gold generate` with a "
            f"higher max_completion_length. {_OR_KEEP_THEM}"
        )


def check_tried_rows(cut: int, tried: int, args: GOLDConfig) -> None:
    """`cut` of the `tried` rows lose the end of their reasoning to `max_length`."""
    if 2 * cut > tried and args.teaches_data and _is_guarded(args):
        raise ValueError(
            f"{cut:,} of {tried:,} rows that were tried reason for more than the {args.max_length:,} tokens "
            "that the models can read, so their answers would not be taught. Set reasoning='drop' to teach "
            f"only the answers. {_OR_KEEP_THEM}"
        )


def check_written_answers(are_cut: list[bool], args: GOLDConfig) -> None:
    """`are_cut` tells for each answer of a run's first steps whether the teacher was cut off in reasoning."""
    # A few answers may be to the hardest prompts by chance.
    is_telling = len(are_cut) >= _FEWEST_ANSWERS
    if is_telling and 2 * sum(are_cut) > len(are_cut) and _is_guarded(args):
        raise ValueError(
            f"{sum(are_cut):,} of {len(are_cut):,} answers were cut off in the teacher's reasoning, so the "
            "student would hardly learn to answer. Raise max_completion_length if the models can read more. "
            f"{_OR_KEEP_THEM}"
        )
