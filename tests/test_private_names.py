"""The private names of other libraries that gold leans on. A test fails by name when one moves."""

import ast
import inspect
from importlib import import_module
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator, hooks
from transformers import Trainer, TrainingArguments

import gold
from support import tiny_model

SOURCES = list(Path(gold.__file__).parent.rglob("*.py"))
# For each method that gold overrides or calls, its first parameters.
TRAINER_METHODS = {
    "_finalize_training": "",
    "_get_dataloader": "dataset description batch_size sampler_fn is_training",
    "_get_output_dir": "trial",
    "_load_best_model": "",
    "_load_from_checkpoint": "resume_from_checkpoint model",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_prepare_inputs": "inputs",
    "_push_from_checkpoint": "checkpoint_folder",
    "_save": "output_dir state_dict",
    "_save_checkpoint": "model trial",
}


def linear():
    return torch.nn.Linear(1, 1)


def scheduler():
    return torch.optim.lr_scheduler.LambdaLR(torch.optim.SGD(linear().parameters()), lambda _: 1)


def checkpointed():
    wrappers = import_module("torch.distributed.algorithms._checkpoint.checkpoint_wrapper")
    return wrappers.checkpoint_wrapper(linear())


def model():
    return tiny_model("bytes")


# What has each name.
OWNERS = {
    **dict.fromkeys(["_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"], linear),
    **dict.fromkeys(["_forward_hooks", "_forward_pre_hooks"], linear),
    **dict.fromkeys(["_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"], model),
    **dict.fromkeys(["_keys_to_ignore_on_save", "_no_split_modules"], model),
    **dict.fromkeys(["_can_compile_fullgraph", "_supports_attention_backend"], model),
    **dict.fromkeys(["_linear_pointwise", "_reorder_linear_weight"], lambda: torch.ops.mkldnn),
    **dict.fromkeys(["_C", "_dynamo", "_grouped_mm"], lambda: torch),
    "_python_dispatch": lambda: torch.utils,
    "_created_lr_scheduler": lambda: Trainer(
        model(), import_module("transformers").TrainingArguments(use_cpu=True)
    ),
    "_ex_iterable": lambda: import_module("datasets").Dataset.from_list([{"a": 1}]).to_iterable_dataset(),
    "_destroy": lambda: torch.library.Library,
    **dict.fromkeys(["_autograd", "_nn"], lambda: torch._C),
    "_cuda_endAllocateToPool": lambda: torch.cuda.memory,
    "_get_current_graph_task_keep_graph": lambda: torch._C._autograd,
    "_version": lambda: torch.zeros(1),
    "_last_lr": scheduler,
    "_orig_mod": lambda: torch.compile(linear()),
    "_checkpoint_wrapped_module": checkpointed,
    "_attn_implementation": lambda: model().config,
    "_from_model_config": lambda: model().generation_config,
    "_VALID_DICT_FIELDS": lambda: TrainingArguments,
    "_n_gpu": lambda: TrainingArguments("unused", use_cpu=True),
    "_train_batch_size": lambda: Trainer(model(), TrainingArguments("unused", use_cpu=True)),
    "_hf_deepspeed_config_weak_ref": lambda: import_module("transformers.integrations.deepspeed"),
    "caching_allocator_warmup": lambda: import_module("transformers.modeling_utils"),
    "hf_api": lambda: import_module("transformers.trainer"),
    "_disable_adapters": lambda: import_module("peft.tuners.tuners_utils").BaseTunerLayer,
    "_old_forward": lambda: hooks.add_hook_to_module(linear(), hooks.ModelHook()),
    "_is_accelerate_prepared": lambda: Accelerator(cpu=True).prepare(linear()),
}
# tests/real_vllm fails without vLLM's, and Python's is documented. Only older transformers has the last.
ELSEWHERE = {"_replace", "_asdict", "_finalizer", "_exit", "_is_stateful"}


@pytest.mark.parametrize("name", TRAINER_METHODS)
def test_trainer_still_calls(name):
    wanted = TRAINER_METHODS[name].split()
    assert list(inspect.signature(getattr(Trainer, name)).parameters)[1:][: len(wanted)] == wanted
    assert f"self.{name}(" in inspect.getsource(Trainer)


@pytest.mark.parametrize("name", OWNERS)
def test_a_library_still_has(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert hasattr(OWNERS[name](), name)


def private_names(paths):
    """Those that the files use, and that gold does not define."""
    own, used = set(), set()
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            match node:
                case ast.Attribute(ast.Call(ast.Name("super")), name) if name[0] == "_" and name[1] != "_":
                    assert name in TRAINER_METHODS
                case ast.Attribute(ast.Name("self"), name, ast.Store()) | ast.FunctionDef(name):
                    own.add(name)
                case ast.ClassDef(body=body):
                    own.update(ast.unparse(line.targets[0]) for line in body if isinstance(line, ast.Assign))
                case ast.Attribute(_, name) | ast.Call(
                    ast.Name("getattr" | "hasattr"), [_, ast.Constant(name), *_]
                ):
                    used.update([name] if path in paths else [])
    return {name for name in used - own if name[0] == "_" and name[1] != "_"}


def test_the_source_uses_no_other():
    assert private_names(SOURCES) <= OWNERS.keys() | ELSEWHERE


def test_only_the_file_of_patches_uses_them():
    others = [path for path in SOURCES if path.name != "patches.py"]
    assert private_names(others) <= {"_replace", "_asdict", "_exit", "_VALID_DICT_FIELDS"}
