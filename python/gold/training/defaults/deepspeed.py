"""Keeps a DeepSpeed configuration and gold's choices in agreement."""

from accelerate.utils import DeepSpeedPlugin
from accelerate.utils.deepspeed import HfDeepSpeedConfig
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

from gold.config import GOLDConfig
from gold.training.defaults.choices import Choices

_KEYS = {
    "per_device_train_batch_size": "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "learning_rate": "optimizer.params.lr",
    "max_grad_norm": "gradient_clipping",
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
    rows_a_step = config.get_value("train_batch_size")
    if isinstance(rows_a_step, int):
        batches_a_step = args.world_size * (args.gradient_accumulation_steps or 1)
        choices.insist(per_device_train_batch_size=max(rows_a_step // batches_a_step, 1))


def fill_in_choices(args: GOLDConfig) -> None:
    """Reads the configuration anew, since its "auto" values were filled in before anything was chosen."""
    if args.deepspeed:
        args.hf_deepspeed_config = HfTrainerDeepSpeedConfig(args.deepspeed)
        args.hf_deepspeed_config.trainer_config_process(args)
        args.deepspeed_plugin = DeepSpeedPlugin(hf_ds_config=args.hf_deepspeed_config)


def update_plugin(plugin: DeepSpeedPlugin, args: GOLDConfig) -> None:
    """Gives a resumed run's values to the configuration that accelerate has already been made with."""
    rows_a_step = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    values = {key: getattr(args, name) for name, key in _KEYS.items()}
    values |= {"train_batch_size": rows_a_step, "scheduler.params.warmup_max_lr": args.learning_rate}
    for key, value in values.items():
        section, name = plugin.hf_ds_config.find_config_node(key)
        if section is not None and isinstance(section.get(name), int | float):
            section[name] = value
