"""Options that gold knows but does not carry out, and the reason for each."""

from dataclasses import dataclass, fields
from typing import Any

from gold.options.fields import changed, refused_option


@dataclass(kw_only=True)
class RefusedOptions:
    """Fields of TRL's configuration, with its defaults."""

    dataset_kwargs: dict[str, Any] | str | None = refused_option(None)
    packing: bool = refused_option(False)
    packing_strategy: str = refused_option("bfd")
    eval_packing: bool | None = refused_option(None)
    padding_free: bool = refused_option(False)
    loss_type: str = refused_option("nll")
    activation_offloading: bool = refused_option(False)
    callbacks: list[str] | None = refused_option(None)
    router_aux_loss_coef: float | None = refused_option(None)
    xtoken_loss_type: str = refused_option("none")
    xtoken_projection_matrix_path: str | None = refused_option(None)
    xtoken_temperature: float = refused_option(1.0)
    xtoken_dynamic_scaling: bool = refused_option(True)
    xtoken_uncommon_topk: int = refused_option(8192)
    xtoken_vocab_topk: int = refused_option(8192)
    xtoken_kl_weight: float = refused_option(1.0)
    xtoken_ce_scale: float = refused_option(0.1)


_NO_PACKING = "gold lays each batch's rows end to end by itself, so padding already costs next to nothing"
_X_TOKEN = (
    "only TRL has it. gold has no X-Token loss; objective='prefix' needs no projection matrix, and "
    "docs/benchmarks.md compares them"
)

REFUSED = {
    **{entry.name: _X_TOKEN for entry in fields(RefusedOptions) if entry.name.startswith("xtoken_")},
    "router_aux_loss_coef": "gold adds no router loss, and nor does TRL's GOLD",
    **dict.fromkeys(["packing", "packing_strategy", "eval_packing", "padding_free"], _NO_PACKING),
    "dataset_kwargs": "rows are tokenized by the collator, so there is no preparation step to configure",
    "loss_type": "choose the loss with objective and uld_crossentropy_weight",
    "activation_offloading": "use gradient_checkpointing to save activation memory",
    "callbacks": "pass callback objects to GOLDTrainer(callbacks=...)",
    "label_smoothing_factor": "the teacher's distribution is the target; use a temperature to smooth it",
    **dict.fromkeys(
        ["use_liger_kernel", "liger_kernel_config"],
        "gold applies the head in chunks itself, and Liger's would bypass it",
    ),
    **dict.fromkeys(
        ["bf16_full_eval", "fp16_full_eval"], "it would round the student's weights for good; use bf16"
    ),
    "parallelism_config": "tensor and context parallel training are not supported",
}


def check_refusals(args: Any) -> None:
    defaults = {entry.name: entry.default for entry in fields(args)}
    for name in changed(args, REFUSED):
        value = getattr(args, name)
        # False and [] are other ways to leave an option unset.
        if value or defaults[name]:
            raise ValueError(f"{name}={value!r} is not supported: {REFUSED[name]}")
    if not args.average_tokens_across_devices:
        raise ValueError("average_tokens_across_devices=False is not supported: counts span all processes")
    if args.completion_only_loss is False:
        raise ValueError("completion_only_loss=False is not supported: each model reads its own prompt")
