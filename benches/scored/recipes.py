"""The ways of training that the scored tasks compare."""

from typing import Any, NamedTuple

STEPS, BATCH = 48, 8
RATES = {"distilgpt2": (2.5e-4, 5e-4, 1e-3), "pythia-70m": (5e-5, 1e-4, 2e-4)}


class Recipe(NamedTuple):
    label: str
    method: str
    """One of `methods.train`'s. Under `jsd`, the teacher is the one with the student's tokenizer."""
    options: dict[str, Any]
    prompts: int = STEPS * BATCH
    """With fewer, the run has as many steps, and so several epochs."""


_HALF = STEPS * BATCH // 2
_OFF_POLICY = {"lmbda": 0.0}
_WARM_START = {"lmbda": 1.0, "lmbda_warmup_steps": 0.5}
_TRL = {**_OFF_POLICY, "uld_skip_student_eos": False, "uld_skip_teacher_eos": False}

METHODS = {
    "fine-tuning": Recipe("fine-tuning", "fine-tuning", {}),
    "prefix": Recipe("gold, `prefix`", "prefix", _OFF_POLICY),
    "ceiling": Recipe("ceiling: `jsd`, same tokenizer", "jsd", {**_OFF_POLICY, "temperature": 1.0}),
    "trl": Recipe("TRL hybrid", "trl", _TRL),
    "p_kl": Recipe("TRL X-Token, `p_kl`", "p_kl", _TRL),
    "h_kl": Recipe("TRL X-Token, `h_kl`", "h_kl", _TRL),
}
"""Each gets the whole sweep."""

VARIANTS = {
    "prefix-half": Recipe("half the prompts, twice", "prefix", _OFF_POLICY, _HALF),
    "on-policy": Recipe("`lmbda=1`", "prefix", {"lmbda": 1.0}),
    "mixed": Recipe("`lmbda=0.5`", "prefix", {"lmbda": 0.5}),
    "warm": Recipe("warm start", "prefix", _WARM_START),
    "warm-half": Recipe("warm start, half the prompts", "prefix", _WARM_START, _HALF),
    "warm-short": Recipe(
        "warm start, samples of 10 tokens", "prefix", {**_WARM_START, "max_completion_length": 10}
    ),
    "beta-0.5": Recipe("`beta=0.5`", "prefix", {**_OFF_POLICY, "beta": 0.5}),
    "tt15": Recipe(
        "the teacher's temperature 1.5", "prefix", {**_OFF_POLICY, "uld_teacher_temperature": 1.5}
    ),
    **{
        f"t{degree}": Recipe(
            f"both temperatures {degree}",
            "prefix",
            {**_OFF_POLICY, "uld_student_temperature": degree, "uld_teacher_temperature": degree},
        )
        for degree in (2, 4)
    },
}
"""Changes to `prefix`, at the rate that its sweep picked."""
