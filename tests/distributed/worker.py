"""One of two gloo processes, which really shard. Runs the jobs in a JSON file, one after another."""

import copy
import gc
import json
import os
import sys
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import torch
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import DistributedType
from peft import LoraConfig
from transformers import TrainerCallback
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from gold import GOLDConfig, GOLDTrainer
from gold.data.scan import scan_dataset
from gold.data.sources import open_splits
from gold.data.tensors import pad, unpad
from gold.models.sharding import local_parts


def score_completions(completions, rows):
    return {"answers": len(completions), "characters": sum(map(len, completions))}


class Shares(TrainerCallback):
    """How many trainable numbers this process holds."""

    def on_step_end(self, args, state, control, model, **_):
        self.student = sum(part.numel() for part in local_parts(model))


class Recording(GOLDTrainer):
    advantages = ()

    def compute_loss(self, model, inputs, *args, **kwargs):
        self.advantages += tuple(map(float, inputs.get("scaled_advantage", ())))
        return super().compute_loss(model, inputs, *args, **kwargs)

    def generate_on_policy_outputs(self, model, inputs, generation_config, pad_token_id=None):
        """With tools, only the row that asks why makes a call, so the processes' loops differ in length."""
        if not self._run.parts.toolbox:
            return super().generate_on_policy_outputs(model, inputs, generation_config, pad_token_id)
        (short := copy.copy(generation_config)).max_new_tokens = 2
        *_, labels, prompts, _ = super().generate_on_policy_outputs(model, inputs, short, pad_token_id)
        tokenizer = self.processing_class
        call = tokenizer.encode('{"name": "count", "arguments": {}}', add_special_tokens=False)
        rows = [
            [*(call if "Why" in prompt and "count" not in prompt else ids), generation_config.eos_token_id[0]]
            for prompt, ids in zip(prompts, unpad(labels, labels >= 0), strict=True)
        ]
        return None, None, pad(rows, -100), None, None


def count() -> int:
    """Counts."""
    return 7


def run(job):
    """Also called by the tests themselves, for the result of one process."""
    lora = job.get("lora") and LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **job["lora"])
    args, shares = GOLDConfig(**job["settings"]), Shares()
    if job.get("is_rotated"):
        job["rows"] = job["rows"][args.process_index :] + job["rows"][: args.process_index]
    scans = patch("gold.training.loaders.scan_dataset", wraps=scan_dataset)
    scanned = scans.start()
    trainer = Recording(
        job["student"],
        job["teacher"],
        args,
        train_dataset=open_splits(job["stream"], None, True, "train")["train"]
        if "stream" in job
        else job["rows"],
        eval_dataset=job["held_out"],
        peft_config=lora,
        callbacks=[shares],
        score_completions=score_completions,
        reward_funcs=[lambda prompts, **_: [args.process_index] * len(prompts)] * ("rewarded" in job),
        tools=[count] * job.get("has_tools", False),
    )
    scans.stop()
    assert scanned.call_count == (0 if args.process_index else 2)
    if job.get("evaluate_first"):
        trainer.evaluate()
    if "record" in job and args.process_index == 0:
        # As the record of an earlier release.
        record = json.loads((path := Path(job["resume"], "gold_run.json")).read_text())
        path.write_text(json.dumps(record | job["record"]))
    trainer.accelerator.wait_for_everyone()
    trainer.train(job.get("resume"))
    evaluation = trainer.evaluate()
    # Scripts often save a whole model from one process alone.
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or trainer.is_world_process_zero():
        trainer.save_model()
    model = torch.nn.ModuleList(filter(None, (each.teacher.model for each in trainer._run.parts.pairings)))
    teacher = sum(part.numel() for part in local_parts(model.requires_grad_()))
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    return {
        "logs": logs,
        "evaluation": evaluation,
        "student": shares.student,
        "teacher": teacher,
        "advantages": trainer.advantages,
    }


def main(jobs_file):
    rank = int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", f"file://{jobs_file}.rendezvous", rank=rank, world_size=2)
    # accelerate shards only over accelerators, so it is told that these processes have them.
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_GPU)
    ddp = torch.nn.parallel.DistributedDataParallel
    start = ddp.__init__
    ddp.__init__ = lambda self, model, device_ids=None, output_device=None, **rest: start(self, model, **rest)
    # gloo does the job of this extension, which would be compiled on first use.
    import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    environment = dict(os.environ)
    for job in json.loads(Path(jobs_file).read_text()):
        # Each job collects garbage several times, and need not go through all that is imported.
        gc.collect()
        gc.freeze()
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        unset_hf_deepspeed_config()
        os.environ.clear()
        os.environ.update(environment, **job["environment"])
        try:
            result = run(job)
        except (ValueError, FloatingPointError, ConnectionError) as error:
            result = {"error": str(error)}
        Path(f"{job['settings']['output_dir']}.{rank}.json").write_text(json.dumps(result))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
