"""The options that define the loss, and the objective that they select."""

import warnings
from dataclasses import dataclass, fields
from typing import Annotated, Any

from gold.options.fields import (
    NonNegative,
    OneOf,
    Positive,
    PositiveInt,
    Share,
    changed,
    check_bounds,
    chosen,
    option,
    refuse_without,
    unwrap_numpy,
)

_TEMPERATURES = ["uld_student_temperature", "uld_teacher_temperature"]
_MERGE = ["use_extended_uld", "uld_token_merge_strategy", "uld_skip_student_eos", "uld_skip_teacher_eos"]
_HYBRID_WEIGHTS = ["uld_hybrid_matched_weight", "uld_hybrid_unmatched_weight"]
OF_DISTILLATION = [
    *("beta", "use_uld_loss", "uld_use_hybrid_loss", "uld_distillation_weight", "teacher_top_k"),
    *(*_TEMPERATURES, *_MERGE, *_HYBRID_WEIGHTS),
]
"""The options that mean nothing to fine-tuning."""
_UNUSED = {
    "jsd": [*_TEMPERATURES, *_MERGE, *_HYBRID_WEIGHTS],
    "uld": ["beta", *_HYBRID_WEIGHTS],
    "hybrid": [],
    "prefix": [*_MERGE, *_HYBRID_WEIGHTS],
    "sft": [],
}


@dataclass(kw_only=True)
class LossOptions:
    """The fields that `GOLDConfig` and `DistillationLoss` share."""

    objective: Annotated[str, OneOf("auto", *_UNUSED)] = option(
        "auto",
        "jsd, uld, hybrid, prefix, sft for plain fine-tuning, or auto: jsd for one tokenizer, else prefix.",
    )
    beta: Share | None = option(
        None, "0 is forward KL, 1 is reverse KL, and between is JSD. Unset: 0, or 0.5 for hybrid."
    )
    temperature: Positive = option(0.9, "Temperature for sampling, and for both models under jsd.")
    use_uld_loss: bool = option(False, "Selects uld, or hybrid together with uld_use_hybrid_loss.")
    uld_use_hybrid_loss: bool = option(False, "Selects hybrid, together with use_uld_loss.")
    use_extended_uld: bool = option(True, "Pair tokens by the text they spell. False pairs them by position.")
    uld_token_merge_strategy: Annotated[str, OneOf("observed", "bayesian")] = option(
        "observed", "Which token of a group gives the full distribution: observed (first) or bayesian (last)."
    )
    uld_hybrid_matched_weight: NonNegative | None = option(
        None, "Weight of hybrid's matched ids. Unset: their share of the teacher's head."
    )
    uld_hybrid_unmatched_weight: NonNegative | None = option(
        None, "Weight of hybrid's unmatched ids. Unset: their share of the teacher's head."
    )
    uld_crossentropy_weight: NonNegative = chosen(
        "Weight of the student's cross-entropy, under any objective. Unset: by the recipe."
    )
    uld_distillation_weight: NonNegative = option(1.0, "Weight of the objective.")
    uld_student_temperature: Positive = option(1.0, "The student's temperature in objectives other than jsd.")
    uld_teacher_temperature: Positive = option(1.0, "The teacher's temperature in objectives other than jsd.")
    uld_skip_student_eos: bool = option(True, "uld and hybrid supervise stopping only if both skips are off.")
    uld_skip_teacher_eos: bool = option(True, "uld and hybrid supervise stopping only if both skips are off.")
    teacher_top_k: PositiveInt | None = option(
        None, "Read only the teacher's likeliest tokens. Unset: all it has, or 20 from a server."
    )
    defaults: Annotated[str | None, OneOf(None, "gold", "trl")] = option(
        None, "For the options that are unset: gold, which chooses them, or trl for TRL's."
    )

    @staticmethod
    def of(config: Any, **changes: Any) -> "LossOptions":
        """A checked copy of `config`'s, or of the defaults."""
        names = [entry.name for entry in fields(LossOptions)]
        unknown = [name for name in changes if name not in names]
        if unknown:
            raise TypeError(f"unknown loss options {unknown}; the options are {names}")
        options = LossOptions(**{name: getattr(config or LossOptions, name) for name in names} | changes)
        if options.uld_crossentropy_weight is None:
            options.uld_crossentropy_weight = float(options.is_fine_tuning)
        unwrap_numpy(options)
        check_bounds(options)
        options.check_loss_options()
        return options

    @property
    def is_fine_tuning(self) -> bool:
        return self.objective == "sft"

    def check_loss_options(self) -> None:
        if self.is_fine_tuning:
            refuse_without(
                self, "another objective than sft, which reads no teacher's scores", OF_DISTILLATION
            )
            if self.uld_crossentropy_weight == 0:
                raise ValueError("objective='sft' is cross-entropy, so uld_crossentropy_weight cannot be 0")
        if len(changed(self, _HYBRID_WEIGHTS)) == 1:
            raise ValueError(f"set both {' and '.join(_HYBRID_WEIGHTS)}, or neither")
        if self.uld_crossentropy_weight == self.uld_distillation_weight == 0:
            raise ValueError(
                "uld_crossentropy_weight and uld_distillation_weight are both 0: there is no loss"
            )
        self._requested_objective()
        if self.uld_skip_student_eos != self.uld_skip_teacher_eos:
            warnings.warn(
                "only one of uld_skip_student_eos and uld_skip_teacher_eos is False. The stop group needs "
                "both sides, so it is still skipped; set both to False to supervise it",
                stacklevel=2,
            )

    def choose_objective(self, shares_vocabulary: bool) -> str:
        """The objective for a pair of tokenizers. Warns of options that it does not read."""
        objective = self._requested_objective()
        # Fine-tuning takes its cross-entropy from the kernel that fits the pair.
        if objective in ("auto", "sft"):
            objective = "jsd" if shares_vocabulary else "prefix"
        if objective == "jsd" and not shares_vocabulary:
            raise ValueError(
                "objective='jsd' compares the two models id by id, but their tokenizers give ids "
                "different bytes. Use objective='auto'"
            )
        if objective == "prefix" and not self.use_extended_uld:
            raise ValueError(
                "prefix needs groups, so use_extended_uld=False needs the uld or hybrid objective"
            )
        unused = changed(self, _UNUSED[objective])
        if unused:
            warnings.warn(f"the {objective} objective does not use {', '.join(unused)}", stacklevel=2)
        return objective

    def beta_for(self, objective: str) -> float:
        """Forward KL unless `beta` is set. TRL's own losses keep TRL's mixture."""
        if self.beta is not None:
            return self.beta
        is_trls = objective in ("uld", "hybrid") or (objective == "jsd" and self.defaults == "trl")
        return 0.5 if is_trls else 0.0

    def _requested_objective(self) -> str:
        if not self.use_uld_loss:
            if self.uld_use_hybrid_loss and self.objective != "hybrid":
                raise ValueError("uld_use_hybrid_loss=True needs use_uld_loss=True or objective='hybrid'")
            return self.objective
        implied = "hybrid" if self.uld_use_hybrid_loss else "uld"
        if self.objective not in ("auto", implied):
            raise ValueError(
                f"objective={self.objective!r} contradicts use_uld_loss=True with "
                f"uld_use_hybrid_loss={self.uld_use_hybrid_loss}, which means {implied!r}"
            )
        return implied
