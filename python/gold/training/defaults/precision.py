"""Whether a run on the CPU has bfloat16 products. On a GPU, `GOLDConfig` has decided that already."""

from contextlib import suppress
from pathlib import Path

from accelerate import state as accelerate_state
from transformers import PreTrainedModel

from gold.config import GOLDConfig
from gold.models.cpu_matmul import is_bfloat16_faster
from gold.models.sharding import asked_sharding
from gold.tokens.adapters import record_of
from gold.training.defaults.choices import Choices

# In a narrower student, the casts cost about what the products save.
_LEAST_WIDTH = 512


def choose_precision(choices: Choices, student: PreTrainedModel) -> str | None:
    """Sets `bf16` if it is unset, and returns any reason that is worth telling.

    It comes before the teachers are loaded, and holds for good, since their weights are rounded to suit.
    """
    args = choices.args
    if args.bf16 is not None:
        return None
    is_on, reason = _choose(args, student)
    for each in (args, *choices.teachers_args):
        each.bf16 = each.is_bf16_chosen = is_on
        each.mixed_precision = "bf16" if is_on else each.mixed_precision
    return reason


def _choose(args: GOLDConfig, student: PreTrainedModel) -> tuple[bool, str | None]:
    is_alone_on_cpu = args.device.type == "cpu" and args.world_size == 1 and not asked_sharding(args)
    # `fp16` or a launcher may have set another.
    if not (is_alone_on_cpu and is_bfloat16_faster()) or args.mixed_precision != "no":
        return False, None
    is_quantised = "quantization_config" in {*args.student_options, *vars(student.config)}
    is_wide = student.config.get_text_config().hidden_size >= _LEAST_WIDTH
    gains = is_wide and not (is_quantised or args.use_vllm or args.defaults == "trl")
    if accelerate_state.is_initialized():
        is_on = accelerate_state.AcceleratorState().mixed_precision == "bf16"
        if is_on != gains:
            return is_on, "an earlier trainer has set it, and accelerate has one for a whole process"
    elif gains and _may_resume_float32(args):
        return False, "as in the run whose checkpoints this one may resume"
    return gains, "this processor multiplies faster in bfloat16" if gains else None


def _may_resume_float32(args: GOLDConfig) -> bool:
    """A trainer learns only in `train` whether it resumes, which is too late to change its precision."""
    named, folder = Path(args.resume_from_checkpoint or "").expanduser(), Path(args.output_dir)
    if args.resume_from_checkpoint and named.is_dir():
        folder = named
    elif not any(folder.glob("checkpoint-*")):
        return False
    # Resuming reports a damaged record.
    with suppress(ValueError):
        return record_of(folder.resolve(), {}).get("settings", {}).get("bf16") is False
    return False
