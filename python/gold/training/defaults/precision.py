"""Whether a command on the CPU has bfloat16 products. On a GPU, `GOLDConfig` has decided that already."""

from transformers import PreTrainedModel

from gold.config import GOLDConfig
from gold.models.cpu_matmul import is_bfloat16_faster
from gold.models.sharding import asked_sharding
from gold.training.defaults.choices import Choices

# In a narrower student, the casts cost about what the products save.
_LEAST_WIDTH = 512


def choose_precision(choices: Choices, student: PreTrainedModel) -> None:
    """Comes before the teachers are loaded, and holds for good, since their weights are rounded to suit."""
    args = choices.args
    if args.bf16 is None:
        is_on = args.may_choose_bf16_on_cpu and _gains_from_bfloat16(args, student)
        for each in (args, *choices.teachers_args):
            each.bf16 = each.is_bf16_chosen = is_on
            each.mixed_precision = "bf16" if is_on else each.mixed_precision
    if args.is_bf16_chosen and args.device.type == "cpu":
        choices.note("precision", "this processor multiplies faster in bfloat16", bf16=True)


def _gains_from_bfloat16(args: GOLDConfig, student: PreTrainedModel) -> bool:
    is_alone_on_cpu = args.device.type == "cpu" and args.world_size == 1 and not asked_sharding(args)
    # `fp16` or a launcher may have set a precision.
    is_open = args.mixed_precision == "no" and args.defaults != "trl" and not args.use_vllm
    is_quantised = "quantization_config" in {*args.student_options, *vars(student.config)}
    is_wide = student.config.get_text_config().hidden_size >= _LEAST_WIDTH
    return is_alone_on_cpu and is_open and is_wide and not is_quantised and is_bfloat16_faster()
