"""Two processes against one, under each of the ready accelerate configurations."""

import itertools
import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from vision_models import picture, save_vision_model

import gold
from distributed import worker
from distributed.setups import environment_of
from serving import serving
from support import ONE_SGD_STEP, UNEQUAL, chat, save_model, weights

pytestmark = pytest.mark.slow

# In each epoch's second batch, one process has no group to supervise and the other has only filler.
ROWS = [*UNEQUAL, chat("Q", "")]
SETTINGS = {
    **ONE_SGD_STEP,
    "learning_rate": 0.1,
    "max_steps": 2,
    "objective": "uld",
    "uld_crossentropy_weight": 0.5,
    "lmbda": 0.0,
    # Greedy, so that samples do not depend on the process that draws them.
    "top_k": 1,
    "max_completion_length": 4,
    "train_sampling_strategy": "sequential",
    "logging_steps": 1,
    "save_steps": 1,
    "disable_tqdm": True,
    "bf16": False,
}
TWO = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "per_device_eval_batch_size": 1}
KINDS = {
    "full": {},
    "tied, on-policy": {"student": "tied", "settings": {"lmbda": 1.0, "objective": "prefix"}},
    "lora on the head": {"lora": {"target_modules": ["q_proj", "lm_head"]}},
    "lora, the teacher samples": {
        "lora": {"target_modules": ["q_proj"]},
        "settings": {"seq_kd": True},
    },
    "two teachers": {"several": True, "settings": {"seq_kd": True, "objective": "prefix"}},
    "averaged": {"own": {"teacher_model_kind": "ema", "teacher_update_rate": 0.5}},
    "live": {"own": {"teacher_model_kind": "live"}},
    "its own base": {"own": {"teacher_model_kind": "base"}, "lora": {"target_modules": ["q_proj"]}},
    "averaged lora": {"own": {"teacher_model_kind": "ema"}, "lora": {"target_modules": ["q_proj"]}},
    "tools": {"settings": {"lmbda": 1.0, "objective": "prefix", "max_completion_length": 90}},
    "derived": {"derived": {}},
    "derived, one rate": {"derived": {"new_token_rate_factor": 1}},
    "derived lora": {"derived": {}, "lora": {"target_modules": ["q_proj"]}},
    "images": {"settings": {"lmbda": 1.0, "lmbda_warmup_steps": 1, "objective": "prefix"}},
}
REWARDED = {"lmbda": 1.0, "num_generations": 2, "objective": "prefix", "max_steps": 1, "save_strategy": "no"}
STATES = {"hidden_state_weight": 10.0, "max_steps": 1}
UNSHARDED = ("images", "derived", "derived lora")
RESUMED = ("full", "averaged")
CASES = [
    *((setup, kind) for setup in ("ddp", "fsdp2", "zero3") for kind in KINDS if kind not in UNSHARDED),
    *(("ddp", kind) for kind in UNSHARDED),
    *((setup, kind) for setup in ("zero1", "zero2") for kind in ("full", "lora on the head")),
    ("zero2", "averaged"),
]
CHOOSING = ("ddp", "fsdp2", "zero3")
GIVING_UP = ("ddp", "fsdp2", "zero2")
TENSOR_PARALLEL = {
    "train_micro_batch_size_per_gpu": 2,
    "zero_optimization": {"stage": 1},
    "tensor_parallel": {"autotp_size": 2},
}
FAILING = {
    "version 1": {"fsdp": True, "fsdp_config": {"version": 1, "sync_module_states": False}},
    "tensor and context parallel": {"deepspeed": TENSOR_PARALLEL},
    "loss is not finite at step 2": {"learning_rate": float("inf"), "save_strategy": "no"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("processes")


@pytest.fixture(scope="module")
def make_job(folder, student, teacher):
    tied = save_model(
        folder / "tied", "bytes", kind="gemma2", tie_word_embeddings=True, final_logit_softcapping=3.0
    )

    seeing = {"student": save_vision_model(folder, "gemma3"), "teacher": save_vision_model(folder, "llava")}
    picture("red").save(folder / "red.png")
    gold.derive(student, folder / "other tokens", UNEQUAL, tokenizer=teacher)

    def make(name, kind, **settings):
        case = KINDS[kind]
        if "own" in case:
            settings |= {**case["own"], "teacher_system_prompt": "Hm.", "objective": "prefix"}
        # In the first batch, the second process has no row for "b".
        routed = [row | {"teacher_id": id} for row, id in zip(ROWS, ["b", None, "a", "a", "b"], strict=True)]
        models = {
            "student": tied if "student" in case else student,
            "teacher": None if "own" in case else {"a": teacher, "b": tied} if "several" in case else teacher,
        }
        if "derived" in case:
            models, settings = (
                {"student": str(folder / "other tokens"), "teacher": student},
                settings | case["derived"],
            )
        if kind == "images":
            # The second process has only text, and so leaves the layers for images unused.
            models, routed[0] = seeing, {**routed[0], "image": str(folder / "red.png")}
        return {
            **models,
            "rows": routed,
            "has_tools": kind == "tools",
            "held_out": [*UNEQUAL[:2], chat("No answer")] if "settings" in case else UNEQUAL[:3],
            "lora": case.get("lora"),
            "settings": {
                **SETTINGS,
                **case.get("settings", {}),
                "output_dir": str(folder / name),
                **settings,
            },
        }

    return make


@pytest.fixture(scope="module")
def alone(make_job):
    options = {"per_device_train_batch_size": 5, "use_cpu": True}
    return {kind: worker.run(make_job(f"alone {kind}", kind, **options)) for kind in KINDS}


@pytest.fixture(scope="module")
def server(teacher):
    """It fails one process once in each set-up, at the second step."""
    counter = itertools.count()

    def fault(path, body):
        is_marked = path == "/v1/completions" and "Why" in server.tokenizer.decode(body["prompt"][0])
        return (400, "no room") if is_marked and next(counter) % 3 == 1 else None

    with serving(teacher) as server:
        server.fault = fault
        yield server


def served_job(make_job, name, server, **options):
    settings = {"teacher_model_server_url": server.url, "objective": "prefix", **options}
    return make_job(name, "full", **settings) | {"teacher": None, "held_out": UNEQUAL[:1] * 3}


def unset_job(make_job, name, **options):
    """Bare prompts, for which gold chooses the rate, the recipe, the batch and the held-out rows."""
    job = make_job(name, "full")
    short = {"num_train_epochs": 8, "max_completion_length": 4, "save_total_limit": 4, "logging_steps": 1}
    settings = {"output_dir": job["settings"]["output_dir"], "disable_tqdm": True, "bf16": False}
    rows = [{"Prompt": f"Add {n} and 3."} for n in range(18)]
    return job | {"rows": rows, "held_out": None, "settings": settings | short | options}


def shard_teacher(setup, kind):
    return None if kind in ("full", "live", "its own base", "images") else setup != "zero1"


def stream_jobs(folder, make_job):
    """A row's completion has a length of its own, which the logs give away."""
    (files := folder / "files").mkdir()
    for name, lengths in (("a", (1, 2, 3, 4)), ("b", (11, 12, 13, 14))):
        (files / f"{name}.jsonl").write_text("\n".join(json.dumps(chat("Q", "~" * n)) for n in lengths))
    resume = {"resume": str(folder / "by row/checkpoint-1")}
    cases = {"by row": {}, "by row, resumed": resume, "by file": {**resume, "record": {"shares_files": True}}}
    for name, case in cases.items():
        job = make_job(name, "full", per_device_train_batch_size=1, per_device_eval_batch_size=1, max_steps=3)
        yield job | {"stream": str(files), "environment": {}, **case}


@pytest.fixture(scope="module")
def together(folder, make_job, server):
    """Runs every job in one pair of processes, since starting them takes longer than a job."""
    jobs = []
    for setup, kind in CASES:
        options = {**TWO, "shard_teacher": shard_teacher(setup, kind)}
        job = {**make_job(f"{setup} {kind}", kind, **options), "environment": environment_of(setup)}
        jobs.append({**job, "evaluate_first": setup in ("ddp", "fsdp2") and kind != "tied, on-policy"})
        if kind in RESUMED:
            resume = f"{job['settings']['output_dir']}/checkpoint-1"
            jobs.append({**job, **make_job(f"{setup} {kind} resumed", kind, **options), "resume": resume})
    jobs += [
        {**make_job(name, "full", **TWO, **values), "environment": {}} for name, values in FAILING.items()
    ]
    for setup in GIVING_UP:
        options = {
            **TWO,
            "per_device_train_batch_size": 1,
            "gradient_accumulation_steps": 3,
            "save_strategy": "no",
        }
        job = {"environment": environment_of(setup), "resume": None}
        jobs.append(served_job(make_job, f"{setup} gave up", server, **options) | job)
        job["resume"] = str(folder / f"{setup} gave up/checkpoint-1")
        jobs.append(served_job(make_job, f"{setup} went on", server, **options) | job)
    jobs += stream_jobs(folder, make_job)
    jobs.append(make_job("unseeded", "full", **TWO) | {"environment": {}, "is_rotated": True})
    for setup in CHOOSING:
        for name, size in (("states", 2), ("accumulated states", 1)):
            sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 2 // size}
            job = make_job(f"{setup} {name}", "two teachers", **sizes, **STATES)
            jobs.append(job | {"environment": environment_of(setup)})
    # Three steps make an epoch, so this one resumes in the middle of the second.
    shuffled = {"train_sampling_strategy": "random", "per_device_train_batch_size": 1, "max_steps": 6}
    jobs.append(make_job("ddp shuffled", "full", **shuffled) | {"environment": {}})
    resume = {"environment": {}, "resume": str(folder / "ddp shuffled/checkpoint-4")}
    jobs.append(make_job("ddp shuffled resumed", "full", **shuffled) | resume)
    job = make_job(
        "rewarded", "full", **REWARDED, per_device_train_batch_size=1, per_device_eval_batch_size=1
    )
    jobs.append(job | {"environment": {}, "rewarded": True})
    for setup in CHOOSING:
        job = unset_job(make_job, f"{setup} unset") | {"environment": environment_of(setup)}
        again = unset_job(make_job, f"{setup} unset, resumed") | {"environment": job["environment"]}
        jobs += [job, again | {"resume": str(folder / f"{setup} unset/checkpoint-12")}]
    (folder / "jobs.json").write_text(json.dumps(jobs))
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1"}
    shared |= {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    processes = [
        subprocess.Popen(
            [sys.executable, worker.__file__, folder / "jobs.json"],
            env={**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return lambda name: [json.loads((folder / f"{name}.{rank}.json").read_text()) for rank in (0, 1)]


def saved(folder):
    if not (folder / "adapter_config.json").exists():
        return AutoModelForCausalLM.from_pretrained(folder).state_dict()
    # Whether an adapter's file also holds the frozen head depends on the set-up.
    weights = load_file(folder / "adapter_model.safetensors")
    return {name: weight for name, weight in weights.items() if "base_layer" not in name}


def assert_same_numbers(actual, expected):
    exact = [name for name in expected if not name.endswith(("second", "runtime", "time"))]
    assert {name: actual[name] for name in exact} == pytest.approx(
        {name: expected[name] for name in exact}, rel=1e-3
    )


@pytest.mark.parametrize(("setup", "kind"), CASES)
def test_two_processes_train_evaluate_and_save_as_one_does(folder, alone, together, setup, kind):
    for result in together(f"{setup} {kind}"):
        assert "error" not in result, result
        for actual, expected in zip(result["logs"], alone[kind]["logs"], strict=True):
            assert_same_numbers(actual, expected)
        assert_same_numbers(result["evaluation"], alone[kind]["evaluation"])
        is_student = kind in ("live", "its own base")
        shards_teacher = (
            setup == "zero3" or bool(shard_teacher(setup, kind)) or (is_student and setup == "fsdp2")
        )
        assert (result["student"] < 0.6 * alone[kind]["student"]) == (setup in ("fsdp2", "zero3"))
        assert (result["teacher"] < 0.8 * alone[kind]["teacher"]) == shards_teacher
    torch.testing.assert_close(
        saved(folder / f"{setup} {kind}"), saved(folder / f"alone {kind}"), atol=1e-5, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("setup", "kind"), [*(case for case in CASES if case[1] in RESUMED), ("ddp", "shuffled")]
)
def test_two_processes_resume_exactly(folder, together, setup, kind):
    assert "error" not in together(f"{setup} {kind} resumed")[0]
    torch.testing.assert_close(
        saved(folder / f"{setup} {kind} resumed"), saved(folder / f"{setup} {kind}"), atol=0, rtol=0
    )


def test_processes_deal_out_a_streams_rows_unless_its_checkpoint_dealt_out_files(together):
    def lengths(name):
        logs = together(name)[0]["logs"]
        return [log["completion_length"] - logs[0]["completion_length"] + 1.5 for log in logs]

    assert lengths("by row") == lengths("by row, resumed") == [1.5, 3.5, 11.5]
    assert lengths("by file")[1:] == [7, 8]


def test_one_process_may_go_on_calling_tools_after_the_other_has_finished(together):
    assert together("fsdp2 tools")[0]["logs"][0]["tools/call_frequency"] == pytest.approx(1 / 5)


def test_a_prompts_samples_are_compared_across_processes(together):
    first, second = together("rewarded")
    assert (first["advantages"], second["advantages"]) == (
        pytest.approx([-(0.5**1.5)], abs=1e-3),
        pytest.approx([0.5**1.5], abs=1e-3),
    )
    assert (first["logs"][0]["reward"], first["logs"][0]["reward_std"]) == pytest.approx((0.5, 0.5**0.5))
    assert first["evaluation"]["eval_reward"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("name", FAILING)
def test_a_failure_is_explained_on_every_process(together, name):
    assert all(name in result["error"] for result in together(name))


def test_rows_in_another_order_on_each_process_are_refused(together):
    assert all("its first rows differ" in result["error"] for result in together("unseeded"))


@pytest.mark.parametrize("setup", GIVING_UP)
def test_a_teacher_that_fails_one_process_stops_both_with_a_checkpoint(folder, together, make_job, setup):
    assert all("no room" in result["error"] for result in together(f"{setup} gave up"))
    options = {"per_device_train_batch_size": 5, "use_cpu": True, "objective": "prefix", "teacher_top_k": 20}
    worker.run(make_job(f"{setup} unbroken", "full", **options))
    assert "error" not in together(f"{setup} went on")[0]
    torch.testing.assert_close(
        saved(folder / f"{setup} went on"), saved(folder / f"{setup} unbroken"), atol=1e-5, rtol=1e-4
    )


def test_torchrun_runs_the_command(folder, alone, student, teacher):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    flags = {
        **SETTINGS,
        **TWO,
        "model_name_or_path": student,
        "teacher_model_name_or_path": teacher,
        "dataset_name": folder / "rows.jsonl",
        "output_dir": folder / "torchrun",
    }
    flags.pop("use_cpu", None)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "-m", "gold", "train"]
    options = {"check": True, "timeout": 300, "env": os.environ | {"CUDA_VISIBLE_DEVICES": ""}}
    subprocess.run([*command, *(f"--{name}={value}" for name, value in flags.items())], **options)
    command[-1:] = "eval", f"--model={folder}/torchrun", f"--dataset_name={folder}/rows.jsonl", "--json"
    command += ["--max_completion_length=4", f"--output_dir={folder}/torchrun eval"]
    assert len(subprocess.run(command, stdout=subprocess.PIPE, **options).stdout.splitlines()) == 1
    torch.testing.assert_close(
        *(weights(AutoModelForCausalLM.from_pretrained(folder / name)) for name in ("torchrun", "alone full"))
    )


@pytest.mark.parametrize("setup", CHOOSING)
def test_hidden_states_teach_as_in_one_process_though_one_lacks_a_teacher(together, make_job, folder, setup):
    name = f"alone states {setup}"
    worker.run(make_job(name, "two teachers", per_device_train_batch_size=4, use_cpu=True, **STATES))
    for run in ("states", "accumulated states"):
        torch.testing.assert_close(saved(folder / f"{setup} {run}"), saved(folder / name), atol=1e-4, rtol=0)


@pytest.mark.parametrize("setup", CHOOSING)
def test_two_processes_choose_the_run_that_one_does_and_resume_it(together, make_job, folder, setup):
    alone = worker.run(unset_job(make_job, f"alone unset {setup}", use_cpu=True))
    for name in (f"{setup} unset", f"{setup} unset, resumed"):
        for result in together(name):
            losses = [[log["loss"] for log in each["logs"]] for each in (result, alone)]
            assert losses[0] == pytest.approx(losses[1], rel=1e-2)
            assert len(losses[0]) == 16
    answers = json.loads((folder / f"{setup} unset/checkpoint-12/teacher_answers.json").read_text())
    assert len(answers["ids"]) == 18


@pytest.mark.filterwarnings("ignore")
def test_one_process_goes_on_where_two_stopped(together, make_job, folder):
    expected = [log["loss"] for log in together("ddp unset")[0]["logs"]]
    job = unset_job(make_job, "on in one", use_cpu=True) | {"resume": str(folder / "ddp unset/checkpoint-12")}
    assert [log["loss"] for log in worker.run(job)["logs"]] == pytest.approx(expected, rel=1e-2)
    job = make_job("by file, in one", "full", per_device_train_batch_size=2, max_steps=3, use_cpu=True)
    with pytest.raises(ValueError, match="the stream was shared between 2 processes"):
        worker.run(job | {"stream": str(folder / "files"), "resume": str(folder / "by file/checkpoint-2")})
