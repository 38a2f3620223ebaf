"""Keeps a DeepSpeed configuration and gold's choices in agreement."""

from accelerate.utils import DeepSpeedPlugin, HfDeepSpeedConfig
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

from gold.config import GOLDConfig
from gold.training.defaults.choices import Choices

_KEYS = {
    "per_device_train_batch_size": "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "learning_rate": "optimizer.params.lr",
    "warmup_steps": "scheduler.params.warmup_num_steps",
}


def adopt_numbers(choices: Choices) -> None:
    """A number that the user wrote in DeepSpeed's configuration counts as set."""
    args = choices.args
    if args.deepspeed_plugin is None:
        return
    config = HfDeepSpeedConfig(args.deepspeed) if args.deepspeed else args.deepspeed_plugin.hf_ds_config
    values = {name: config.get_value(key) for name, key in _KEYS.items()}
    choices.insist(**{name: value for name, value in values.items() if isinstance(value, int | float)})


def fill_in_choices(args: GOLDConfig) -> None:
    """Reads the configuration anew, since its "auto" values were filled in before anything was chosen."""
    if args.deepspeed:
        args.hf_deepspeed_config = HfTrainerDeepSpeedConfig(args.deepspeed)
        args.hf_deepspeed_config.trainer_config_process(args)
        args.deepspeed_plugin = DeepSpeedPlugin(hf_ds_config=args.hf_deepspeed_config)
