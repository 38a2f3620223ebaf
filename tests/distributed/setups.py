"""The ready configurations, for processes that tests start by themselves."""

import os

from accelerate.commands import launch
from accelerate.utils import prepare_deepspeed_cmd_env, prepare_multi_gpu_env

from support import ROOT


def environment_of(setup):
    """What `accelerate launch` sets for a ready configuration, but in float32."""
    flags = [
        f"--config_file={ROOT}/examples/accelerate/{setup}.yaml",
        "--num_processes=2",
        "--mixed_precision=no",
    ]
    args, defaults, *_ = launch._validate_launch_command(
        launch.launch_command_parser().parse_args([*flags, "script"])
    )
    args.deepspeed_fields_from_accelerate_config = ",".join(defaults.deepspeed_config or ())
    args.main_process_port = 0
    found = prepare_deepspeed_cmd_env(args)[1] if args.use_deepspeed else prepare_multi_gpu_env(args)
    return {name: value for name, value in found.items() if os.environ.get(name) != value}
