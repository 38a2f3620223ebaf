"""A program written against release 7dc3c8b. It uses every public name and flag, and returns its numbers.

It must never be edited to suit a later release. Run it in a copy of `7dc3c8b/`, whose `numbers.json`
holds what each of `PARTS` returned under that release.
"""

import contextlib
import io
import json
import shlex
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorWithPadding

from gold import Aligner, Alignment, DistillationLoss, GOLDCollator, GOLDConfig, GOLDTrainer
from gold.cli import main

SCHEDULE = {
    "learning_rate": 1e-2,
    "max_steps": 4,
    "per_device_train_batch_size": 2,
    "max_completion_length": 6,
    "logging_steps": 1,
    "disable_tqdm": True,
    "use_cpu": True,
}
STORED_RUN = {**SCHEDULE, "output_dir": "run", "objective": "hybrid", "lmbda": 0.0, "save_steps": 2}
"""The settings of `run/checkpoint-2`."""

LOSSES = {
    "jsd": {"objective": "jsd", "beta": 0.2, "temperature": 1.3},
    "uld": {"use_uld_loss": True, "use_extended_uld": False, "uld_crossentropy_weight": 0.5},
    "hybrid": {
        "use_uld_loss": True,
        "uld_use_hybrid_loss": True,
        "uld_token_merge_strategy": "bayesian",
        "uld_hybrid_matched_weight": 0.7,
        "uld_hybrid_unmatched_weight": 0.2,
        "uld_distillation_weight": 2.0,
        "uld_student_temperature": 1.2,
        "uld_teacher_temperature": 0.8,
        "uld_skip_student_eos": False,
        "uld_skip_teacher_eos": False,
    },
    "prefix": {},
}

FILES = "--model_name_or_path student --teacher_model_name_or_path teacher --dataset_name data"
STEPS = "--learning_rate 1e-2 --max_steps 2 --per_device_train_batch_size 2 --logging_steps 1 --use_cpu"
COLUMNS = "--dataset_prompt_field ask --dataset_completion_field reply"
TRAININGS = {
    "sampled": """--config settings.yaml --objective hybrid --lmbda 0.5 --seq_kd --top_k 1 --top_p 0.9
        --temperature 0.8 --num_generations 2 --generation_batch_size 1 --log_completions
        --log_completions_steps 1 --num_completions_to_print 1 --shuffle_dataset --dtype float32
        --attn_implementation eager --model_revision main --teacher_model_revision main
        --teacher_tokenizer_name_or_path teacher --shard_teacher false --trust_remote_code false""",
    "cut": f"""--objective hybrid --lmbda 0 {COLUMNS} --dataset_train_split validation
        --dataset_test_split validation --max_length 24 --truncation_mode keep_end --pad_to_multiple_of 8
        --completion_only_loss true --assistant_only_loss --chat_template_path teacher --eos_token '<end>'
        --pad_token '<eos>' --dataset_num_proc 1 --model_init_kwargs '{{"dtype": "float32"}}'
        --teacher_model_init_kwargs '{{"dtype": "float32"}}' --dataset_name columns""",
    "adapter": """--objective hybrid --lmbda 0 --use_peft --lora_r 2 --lora_alpha 4 --lora_dropout 0
        --lora_target_modules q_proj v_proj --lora_modules_to_save norm --lora_task_type CAUSAL_LM
        --use_rslora --use_dora --disable_dropout false --dataset_streaming
        --dataset_messages_field messages --dataset_text_field text""",
}
# These need a server, an account or a device, so they are only checked.
CHECKS = [
    """--use_vllm --vllm_mode server --vllm_server_host localhost --vllm_server_port 8002
        --vllm_server_timeout 5 --vllm_group_port 51217 --vllm_sync_frequency 2
        --vllm_structured_outputs_regex 'a+'""",
    "--use_vllm --vllm_mode server --vllm_server_base_url http://127.0.0.1:8002",
    """--use_vllm --vllm_gpu_memory_utilization 0.3 --vllm_tensor_parallel_size 1 --vllm_max_model_length 2048
        --vllm_model_impl auto --vllm_enable_sleep_mode --vllm_engine_kwargs '{"enforce_eager": true}'""",
    """--report_to wandb --wandb_entity e --wandb_project p --wandb_run_group g --log_completions
        --wandb_log_unique_prompts false --hub_model_revision b --push_to_hub_revision
        --overwrite_hub_revision --resume_from_checkpoint --resume_despite_changes""",
    """--use_peft --load_in_4bit --bnb_4bit_quant_type fp4 --bnb_4bit_quant_storage uint8
        --use_bnb_nested_quant""",
    "--use_peft --load_in_8bit",
    "--use_peft --lora_dropout 0 --lora_target_modules v_proj --lora_target_parameters q_proj.weight",
    # The refused options, at the values that TRL's configuration files hold.
    """--packing false --packing_strategy bfd --eval_packing false --padding_free false --loss_type nll
        --activation_offloading false --use_privileged_context false
        --privileged_context_column privileged_context --xtoken_loss_type none --xtoken_temperature 1
        --xtoken_dynamic_scaling true --xtoken_uncommon_topk 8192 --xtoken_vocab_topk 8192
        --xtoken_kl_weight 1 --xtoken_ce_scale 0.1 --config unset.yaml""",
]
ALIGNMENTS = {
    "text": "'204 zebras' --html page.html",
    "file": "--file answer.txt --prompt 'How many?'",
    "ids": "--student_ids 40,41,270",
    "row": f"--dataset_name columns --dataset_split validation --row 1 {COLUMNS} --dataset_text_field text",
    "report": "--dataset_name data --dataset_config default --max_rows 3 --dataset_messages_field messages",
    "models": "'204 zebras' --models --objective hybrid",
}
EVALUATION = f"""--model student --dataset_name columns --dataset_test_split validation {COLUMNS}
    --answer_column reply --answer_pattern '[a-z]' --max_length 64 --max_completion_length 4 --batch_size 3
    --dtype float32 --trust_remote_code false --dataset_text_field text --dataset_config default"""


def rows():
    return [json.loads(line) for line in Path("data/train.jsonl").read_text("utf-8").splitlines()]


def gold(command):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(shlex.split(command)) == 0, command
    return output.getvalue()


def without_times(logs):
    timed = ("runtime", "per_second", "flos", "preparation_time")
    return [{name: value for name, value in log.items() if not name.endswith(timed)} for log in logs]


def make_aligner(teacher="teacher"):
    return Aligner(
        AutoTokenizer.from_pretrained("student"),
        teacher,
        student_stop_ids=[0],
        teacher_stop_ids=0,
        student_head_width=328,
        teacher_head_width=None,
        conversational=True,
    )


def aligning():
    aligner = make_aligner()
    texts = ["204 zebras ran", "Ça va?"]
    alignment = aligner.align(*(AutoTokenizer.from_pretrained(name)(texts)["input_ids"] for name in MODELS))
    arrays = {name: getattr(alignment, name) for name in ("spans", "offsets", "stopped", "left_out")}
    return {
        **{name: array.tolist() for name, array in arrays.items()},
        "groups": Alignment(**arrays).groups(len(alignment) - 1),
        "matches": [len(aligner.matches), *aligner.matches.sum(axis=0).tolist()],
    }


def collating():
    collator = GOLDCollator(
        make_aligner(),
        max_length=40,
        max_completion_length=6,
        truncation_mode="keep_start",
        pad_to_multiple_of=4,
        completion_only_loss=None,
        dataset_text_field="text",
        dataset_messages_field=None,
        dataset_prompt_field=None,
        dataset_completion_field=None,
    )
    batch = collator([rows()[0], {"prompt": "Say", "weight": 2}], return_tensors="pt")
    assert collator.torch_call(rows()[:1]).keys() == batch.keys()
    sampled = collator.with_completions(batch, [None, [40, 0]], sampled_by="teacher", reader_max_length=64)
    return [{name: values.tolist() for name, values in each.items()} for each in (batch, sampled)]


def scoring(name):
    student, teacher = map(AutoModelForCausalLM.from_pretrained, MODELS)
    aligner = make_aligner("student" if name == "jsd" else "teacher")
    if name == "jsd":
        teacher = AutoModelForCausalLM.from_pretrained("run/checkpoint-2")
    batch = GOLDCollator(aligner)(rows()[:3])
    loss = DistillationLoss(aligner, GOLDConfig("unused", use_cpu=True), chunk_size=16, **LOSSES[name])
    counts = loss.count(batch)
    ours, theirs = student.model(batch["input_ids"])[0], teacher.model(batch["teacher_input_ids"])[0]
    values = [
        loss(student.lm_head(ours), teacher.lm_head(theirs), batch),
        loss(ours, theirs, batch, student_head=student.lm_head, teacher_head=teacher.lm_head, counts=counts),
        loss.from_models(student, teacher, batch, counts=2 * counts),
    ]
    values[-1].backward()
    gradient = student.lm_head.weight.grad.norm().item()
    return {"counts": counts.tolist(), "losses": [value.item() for value in values], "gradient": gradient}


class Watching(GOLDTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.seen = [*getattr(self, "seen", []), *inputs["row_number"].tolist()]
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)


def training(name):
    student, tokenizer = (
        AutoModelForCausalLM.from_pretrained("student"),
        AutoTokenizer.from_pretrained("student"),
    )
    tokenizer.pad_token = tokenizer.eos_token
    trainer = Watching(
        model=student,
        teacher_model="run/checkpoint-2" if name == "jsd" else "teacher",
        args=GOLDConfig(name, **SCHEDULE, **LOSSES[name], lmbda=0.5, top_k=1, save_strategy="no"),
        data_collator=DataCollatorWithPadding(tokenizer),
        train_dataset=rows(),
        eval_dataset=rows()[:2],
        processing_class=tokenizer,
        compute_metrics=lambda predicted: {"positions": predicted.predictions.size},
        callbacks=[],
        optimizers=(torch.optim.SGD(student.parameters(), lr=0.1), None),
        preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
        peft_config=None,
        score_completions=lambda completions, rows: {"characters": sum(map(len, completions))},
    )
    prompts = GOLDCollator(make_aligner())(rows()[:2])
    *tensors, asked, written = trainer.generate_on_policy_outputs(
        student, prompts, trainer.generation_config, 0
    )
    trainer.train()
    trainer.evaluate()
    sample = [[tensor.tolist() for tensor in tensors], asked, written]
    return {"sample": sample, "rows": trainer.seen, "logs": without_times(trainer.state.log_history)}


def resuming():
    trainer = GOLDTrainer("student", "teacher", GOLDConfig(**STORED_RUN), train_dataset=rows())
    trainer.train(resume_from_checkpoint=True)
    norms = [parameter.norm().item() for parameter in trainer.model.parameters()]
    return {"logs": without_times(trainer.state.log_history), "weights": norms}


def training_by_command(name):
    gold(f"train {FILES} {STEPS} --max_completion_length 6 --output_dir {name} {TRAININGS[name]}")
    state = json.loads(Path(name, "checkpoint-2/trainer_state.json").read_text())
    return without_times(state["log_history"])


def checking():
    commands = (f"check {FILES} {STEPS} --dataset_config default {flags}" for flags in CHECKS)
    return [gold(command).split()[:2] for command in commands]


MODELS = "student", "teacher"
PARTS = {
    "Aligner": aligning,
    "GOLDCollator": collating,
    **{f"DistillationLoss {name}": lambda name=name: scoring(name) for name in LOSSES},
    **{f"GOLDTrainer {name}": lambda name=name: training(name) for name in LOSSES},
    "resuming": resuming,
    **{f"gold train {name}": lambda name=name: training_by_command(name) for name in TRAININGS},
    "gold check": checking,
    **{
        f"gold align {name}": lambda flags=flags: json.loads(
            gold(f"align --student student --teacher teacher --json {flags}")
        )
        for name, flags in ALIGNMENTS.items()
    },
    "gold eval": lambda: json.loads(gold(f"eval {EVALUATION}")),
}
