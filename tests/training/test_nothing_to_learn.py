"""A run that could learn nothing does not start."""

import shutil

import pytest
from transformers import AutoTokenizer, GenerationConfig

from gold.cli import main
from gold.generation.base import Generations
from gold.generation.local import ModelGenerator, sample
from gold.training.defaults.lengths import Longest, completion_room
from support import ROOT, chat, losses, save_model, tiny_model, tokenizer
from training.test_varied_prompts import taught

UNSET = {"uld_crossentropy_weight": None}


@pytest.mark.parametrize("settings", [{}, UNSET, {"lmbda": 1.0}])
def test_a_forgotten_teacher_is_an_error(make_trainer, settings, tmp_path):
    with pytest.raises(ValueError, match="no teacher is given"):
        make_trainer(teacher_model=None, **settings).train()
    assert not list(tmp_path.glob("run/*.safetensors"))


@pytest.mark.parametrize("command", ["check", "train"])
def test_both_commands_name_the_flag(command, student, tmp_path, capsys):
    flags = [f"--model_name_or_path={student}", f"--output_dir={tmp_path}"]
    flags += [f"--dataset_name={ROOT}/examples/demo/notes.csv"]
    assert main([command, *flags])
    assert "Name one with teacher_model_name_or_path" in capsys.readouterr().err
    flags += ["--uld_crossentropy_weight=0", f"--teacher_model_name_or_path={student}"]
    assert main([command, *flags])
    assert "the teacher is the student itself" in capsys.readouterr().err


def test_the_student_is_known_as_the_teacher_under_any_name(make_trainer, student, tmp_path):
    kinds = [{"teacher_model": None, "teacher_model_kind": kind} for kind in ("base", "live", "ema")]
    copy = str(shutil.copytree(student, tmp_path / "copy"))
    for settings in [*kinds, {"teacher_model": copy}, {"teacher_model": {"a": copy, "b": student}}]:
        with pytest.raises(ValueError, match="the teacher is the student itself"):
            make_trainer(**settings).train()


@pytest.mark.parametrize(
    "settings",
    [
        {"teacher_system_prompt": "Be brief."},
        {"uld_crossentropy_weight": 1.0},
        {"teacher_model_kind": "base", **UNSET},
        {"objective": "prefix", "uld_teacher_temperature": 0.5},
    ],
)
def test_a_copy_that_has_something_to_teach_is_a_teacher(make_trainer, settings):
    (trainer := make_trainer(teacher_model=None, max_steps=1, **settings)).train()
    assert losses(trainer)[0] > 1e-3


def test_a_teacher_that_is_assigned_later_counts(make_trainer):
    trainer = make_trainer(teacher_model=None, max_steps=1)
    trainer.teacher_model = tiny_model("bytes", seed=3).eval()
    trainer.train()
    assert losses(trainer)[0] > 1e-3


def one(completions, **_):
    return [1.0] * len(completions)


REWARDED = {"reward_funcs": [one], "lmbda": 1.0, "num_generations": 2}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_steps": 0}, "max_steps=0 leaves no step"),
        ({"max_steps": -1, "num_train_epochs": 0}, "leaves no step"),
        ({"dataloader_drop_last": True, "per_device_train_batch_size": 32}, "leaves nothing of 8 rows"),
        ({**REWARDED, "reward_weights": [0.0]}, "every one of the reward_weights is 0"),
        ({**REWARDED, "lmbda_warmup_steps": 2}, "none of the 2 steps to be rewarded"),
    ],
)
def test_settings_that_leave_nothing_to_train_on(make_trainer, settings, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(**settings)


def test_a_teacher_with_no_rows_does_not_count(make_trainer, student, teacher):
    with pytest.raises(ValueError, match="the teacher is the student itself"):
        make_trainer(teacher_model={"a": student, "b": teacher}, teacher_weights={"b": 0}).train()


def few_shot(question):
    return {"messages": chat("Sky?", "Blue.")["messages"] + chat(question)["messages"]}


def test_a_few_shot_prompt_teaches_what_it_does_under_prompt(make_trainer):
    rows = [few_shot("Grass?"), few_shot("Snow?")]
    as_messages = make_trainer(train_dataset=rows)
    as_prompts = make_trainer(train_dataset=[{"prompt": row["messages"]} for row in rows])
    as_written = make_trainer(train_dataset=rows, seq_kd=False)
    for trainer in (as_messages, as_prompts, as_written):
        trainer.train()
    assert losses(as_messages) == pytest.approx(losses(as_prompts))
    assert losses(as_messages) != pytest.approx(losses(as_written))


def test_a_conversation_that_breaks_off_among_whole_ones_keeps_its_answers(make_trainer):
    rows = [few_shot("Grass?"), chat("Why?", "So."), chat("How?", "Thus.")]
    unset, as_written = make_trainer(train_dataset=rows), make_trainer(train_dataset=rows, seq_kd=False)
    unset.train()
    as_written.train()
    assert losses(unset) == losses(as_written)


def test_steps_with_no_token_to_teach_stop_the_run(make_trainer, teacher, tmp_path):
    thinking = AutoTokenizer.from_pretrained(teacher)
    thinking.chat_template += "{% if add_generation_prompt %}<think>\n{% endif %}"
    thinking.save_pretrained(folder := shutil.copytree(teacher, tmp_path / "thinking"))
    rows = [chat("Why?"), chat("How?")]
    trainer = make_trainer(teacher_model=str(folder), train_dataset=rows, reasoning="drop", max_steps=9)
    with pytest.raises(ValueError, match="had no token to teach"):
        trainer.train()


def test_options_of_sampling_are_not_ignored_in_silence(make_trainer):
    with pytest.warns(UserWarning, match="nothing reads temperature, top_k"):
        make_trainer(temperature=0.2, top_k=3)


@pytest.mark.parametrize("metric", ["bits_per_byte", "eval_cross_entropy"])
def test_the_best_student_has_the_fewest_bits(make_trainer, metric):
    rows, every_step = [chat("Why?", "So.")] * 2, {"eval_strategy": "steps", "save_strategy": "steps"}
    trainer = make_trainer(
        train_dataset=rows,
        eval_dataset=[chat("How?", "So.")],
        uld_crossentropy_weight=3.0,
        metric_for_best_model=metric,
        eval_steps=1,
        save_steps=1,
        **every_step,
    )
    trainer.train()
    assert trainer.state.best_global_step == 2


@pytest.mark.parametrize(("prompt", "room"), [(100, 899), (870, 154), (2000, 256)])
def test_room_for_an_answer_cuts_no_prompt_that_could_fit(prompt, room):
    assert (
        completion_room(Longest(prompt=prompt), 1024, is_open=True, reasons=False, keeps_prompts=False)
        == room
    )


def test_prompts_that_lose_their_start_are_counted(make_trainer):
    with pytest.warns(UserWarning, match="1 of 2 prompts .* lose their start"):
        make_trainer(train_dataset=[chat("Why? " * 100), chat("How?")], max_length=64)


def test_traces_that_end_on_a_result_keep_their_calls(make_trainer):
    call = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"name": "tide", "arguments": {"port": "Oban"}}],
    }
    rows = [{"messages": [*chat("When?")["messages"], call, {"role": "tool", "content": "Now."}]}] * 2
    unset, as_written = make_trainer(train_dataset=rows), make_trainer(train_dataset=rows, seq_kd=False)
    unset.train()
    as_written.train()
    assert losses(unset) == losses(as_written)


def test_a_run_that_would_lose_most_of_its_rows_does_not_start(make_trainer):
    good = [{"prompt": f"Q{n}", "completion": "A", "label": True} for n in range(2)]
    with pytest.raises(ValueError, match=r"(?s)3 of 5 rows.*That is most of them"):
        make_trainer(train_dataset=[*good, *[{"ask": "Q"}] * 3])
    with pytest.warns(UserWarning, match="3 of 5 rows"):
        make_trainer(train_dataset=[*good, *[good[0] | {"label": False}] * 3])


@pytest.mark.filterwarnings("ignore:every prompt's samples")
def test_rewards_that_never_differ_stop_a_run_that_has_no_other_teacher(make_trainer):
    def constant(completions, **_):
        return [0.0] * len(completions)

    settings = {"lmbda": 1.0, "num_generations": 2, "max_steps": 8, "max_completion_length": 2}
    trainer = make_trainer(teacher_model=None, reward_funcs=constant, distillation_weight=0, **settings)
    with pytest.raises(ValueError, match="in 8 steps, every prompt's samples got equal rewards"):
        trainer.train()


@pytest.mark.filterwarnings("ignore")
def test_equal_rewards_do_not_stop_a_resumed_run_that_has_learnt(make_trainer, monkeypatch):
    def at_first(completions, trainer_state, **_):
        return [float(number) * (trainer_state.global_step == 0) for number in range(len(completions))]

    monkeypatch.setattr("gold.training.idle._MOST_STEPS_WITHOUT_ADVANTAGE", 8)
    settings = {"lmbda": 1.0, "num_generations": 2, "max_completion_length": 2, "save_strategy": "steps"}
    settings |= {"teacher_model": None, "reward_funcs": at_first, "distillation_weight": 0}
    make_trainer(**settings, max_steps=1).train()
    assert make_trainer(**settings, max_steps=10).train(resume_from_checkpoint=True).global_step == 10


def test_rows_that_a_column_marks_for_testing_are_not_trained_on(make_trainer):
    rows = [{"question": "Why?", "answer": "So.", "Split": name} for name in ("train", "Test")]
    with pytest.raises(ValueError, match=r"marks rows of train_dataset as \['test', 'train'\]"):
        make_trainer(train_dataset=rows)


def test_a_single_step_cannot_warm_up(make_trainer):
    with pytest.raises(ValueError, match="a run of one step would learn nothing"):
        make_trainer(max_steps=1, warmup_steps=0.1, lr_scheduler_type="linear")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("weight", [None, 0])
def test_equal_rewards_stop_a_run_with_no_teacher_however_often_it_is_resumed(make_trainer, weight):
    settings = {"lmbda": 1.0, "num_generations": 2, "max_steps": 8, "max_completion_length": 2}
    settings |= {
        "teacher_model": None,
        "distillation_weight": weight,
        "save_strategy": "steps",
        "save_steps": 6,
    }
    for _ in range(2):
        trainer = make_trainer(reward_funcs=lambda completions, **_: [0.0] * len(completions), **settings)
        with pytest.raises(ValueError, match="in 8 steps, every prompt's samples got equal rewards"):
            trainer.train(resume_from_checkpoint=True)


@pytest.mark.parametrize("settings", [{"lmbda": 1.0}, {"seq_kd": True}])
def test_documents_are_not_ignored_by_a_run_that_only_samples(make_trainer, settings):
    rows = [{"text": f"What is {number} + 3?"} for number in range(4)]
    with pytest.raises(ValueError, match="set dataset_prompt_field='text'"):
        make_trainer(train_dataset=rows, **settings)


def test_rewards_that_are_only_logged_do_not_pick_the_student(make_trainer):
    settings = {
        "lmbda": 1.0,
        "num_generations": 2,
        "dataset_test_size": 2,
        "max_steps": 8,
        "save_strategy": None,
    }
    settings["reward_funcs"] = lambda completions, **_: [0.0] * len(completions)
    metrics = [
        make_trainer(**settings, distillation_weight=each).args.metric_for_best_model for each in (0.5, 1)
    ]
    assert metrics == ["reward", "loss"]


def test_test_rows_without_the_teachers_notes_do_not_favour_the_untrained_student(make_trainer):
    rows = [{"question": f"Who is {n}?", "answer": "Mia.", "privileged_context": "Mia."} for n in range(8)]
    settings = {"teacher_model": None, "teacher_model_kind": "base", "use_privileged_context": True}
    settings |= {"train_dataset": rows, "max_steps": 32, "save_strategy": None, "lmbda": 1.0}
    noted = [{"question": "Who?", "answer": "Mia.", "privileged_context": "Mia."}]
    assert make_trainer(**settings, eval_dataset=noted).args.load_best_model_at_end
    trainer = make_trainer(**settings, eval_dataset=[{"question": "Who?", "answer": "Mia."}])
    assert not trainer.args.load_best_model_at_end


@pytest.mark.parametrize("kind", [[], ["--teacher_model_kind=ema"]])
def test_a_student_is_not_judged_against_itself(student, tmp_path, capsys, kind):
    (tmp_path / "train.csv").write_text("question,privileged_context\nWho is it?,It is Mia.\n")
    (tmp_path / "test.csv").write_text("question,right\nWho?,Mia\n")
    flags = [
        f"--model_name_or_path={student}",
        f"--dataset_name={tmp_path}",
        "--use_privileged_context",
        *kind,
    ]
    assert main(["check", *flags]) == 1
    assert "judged against itself" in capsys.readouterr().err
    assert main(["check", *flags, "--answer_column=right"]) == 0


def test_a_long_prompt_stays_whole_and_shortens_only_its_own_answer(make_trainer, tmp_path):
    rows = [chat("How?"), chat("Why? " * 22), chat("Who? " * 200)]
    student = save_model(tmp_path / "short", "bytes", kind="gpt2", max_position_embeddings=128)
    with pytest.warns(UserWarning, match="1 of 3 rows have a prompt that is more than a model can read"):
        trainer = make_trainer(model=student, train_dataset=rows, max_completion_length=None, lmbda=1.0)
    seen = taught(trainer)
    assert trainer.args.max_completion_length == 64
    (whole,) = trainer._run.parts.tokenizer.tokenize_rows(rows[1:2])
    assert 64 < len(whole.student.prompt) < 128
    assert not whole.pairs[0].prompt_truncated
    assert {each.question for each in seen} == {"How?", "Why? " * 22}


@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 1.0001}])
def test_each_sample_ends_where_the_models_positions_do(settings):
    model = tiny_model("bytes", "gpt2", max_position_embeddings=32).eval()
    config = GenerationConfig(max_new_tokens=16, pad_token_id=0, **settings)
    prompts = [[40] * 4, [41] * 29, [42] * 20]
    together = sample(model, prompts, config).ids
    assert together == [sample(model, [prompt], config).ids[0] for prompt in prompts]
    assert list(map(len, together)) == [16, 3, 12]


def test_no_sample_goes_past_what_every_model_can_read(make_trainer, tmp_path):
    teacher = save_model(tmp_path / "short", "bytes", kind="gpt2", max_position_embeddings=128, seed=1)
    run = {"train_dataset": [chat("How?"), chat("Why? " * 22)], "max_completion_length": None, "lmbda": 1.0}
    trainer = make_trainer(teacher_model=teacher, **run)
    seen = taught(trainer)
    rows = [trainer._run.parts.tokenizer.tokenize(each.unanswered()) for each in seen]
    lengths = [len(row.student.prompt) + len(each.sample.ids) for row, each in zip(rows, seen, strict=True)]
    assert max(lengths) == 128


@pytest.fixture
def short(tmp_path):
    return save_model(tmp_path / "short", "bytes", kind="gpt2", max_position_embeddings=256, seed=1)


def test_a_teachers_context_that_fits_is_not_cut_for_an_open_answer(make_trainer, short):
    rules = "zq " * 50 + "Last rule."
    run = {"train_dataset": [chat("How?")], "max_completion_length": None, "teacher_system_prompt": rules}
    with pytest.warns(UserWarning, match="the teacher has room for under 128 tokens of most answers"):
        trainer = make_trainer(teacher_model=short, **run)
    (row,) = trainer._run.parts.tokenizer.tokenize_rows([chat("How?")])
    assert rules in tokenizer("bytes").decode(row.prompt(0))


def test_the_lengths_that_gold_chose_keep_prompts_whole_when_they_are_typed(make_trainer, short):
    rows = [chat("How?"), chat("zq " * 75)]
    with pytest.warns(UserWarning, match="1 of 2 prompts .* under 64 tokens for an answer"):
        trainer = make_trainer(model=short, train_dataset=rows, max_length=256, max_completion_length=128)
    assert not trainer._run.parts.tokenizer.tokenize_rows(rows)[1].pairs[0].prompt_truncated


def test_rows_that_reason_for_longer_than_the_student_reads_are_refused(make_trainer, short):
    run = {"model": short, "train_dataset": [chat("Why?", f"<think>{'zq ' * 99}</think>So.")]}
    for reasoning in (None, "keep"):
        with pytest.raises(ValueError, match="1 of 1 rows that were tried reason for more than the 256"):
            make_trainer(**run, reasoning=reasoning)
    assert make_trainer(**run, reasoning="drop").train().global_step == 2
    long_answer = run | {"train_dataset": [chat("Why?", f"<think>Hm.</think>{'zq ' * 99}")]}
    with pytest.warns(UserWarning, match="most rows are cut"):
        make_trainer(**long_answer)


def test_a_teacher_that_seldom_ends_its_reasoning_stops_the_run(make_trainer, monkeypatch):
    def generate(_, prompts, config):
        texts = ("So." if "0" in pieces.decode(list(prompt)) else "<think>Hm, so" for prompt in prompts)
        answers = [pieces(text, add_special_tokens=False)["input_ids"] for text in texts]
        return Generations([ids + config.eos_token_id[:1] * (len(ids) < 4) for ids in answers])

    pieces = tokenizer("pieces")
    monkeypatch.setattr(ModelGenerator, "generate", generate)
    run = {"train_dataset": [chat(f"Why {number}?") for number in range(4)], "max_steps": 8}
    for reasoning in (None, "keep"):
        with pytest.raises(ValueError, match="12 of 16 answers were cut off in the teacher's reasoning"):
            make_trainer(**run, reasoning=reasoning).train()
    with pytest.raises(ValueError, match="6 of 8 answers were cut off in the teacher's reasoning"):
        make_trainer(**run | {"max_steps": 4}).train()
    saves = {"save_strategy": "steps", "save_steps": 8}
    assert make_trainer(**run, **saves, reasoning="keep_unfinished").train().global_step == 8
    # A run is judged once, by its first steps.
    assert make_trainer(**run | {"max_steps": 20}).train(resume_from_checkpoint=True).global_step == 20


def test_a_row_of_numbers_is_measured_though_others_have_more_bytes(make_trainer):
    prose = [chat("the " * 400 + str(number), "So.") for number in range(10)]
    numbers = chat("9071 " * 300, "So.")
    trainer = make_trainer(train_dataset=[*prose, numbers])
    assert len(prose) in trainer._run.parts.training.longest_prompts.indices
    assert not trainer._run.parts.tokenizer.tokenize_rows([numbers])[0].pairs[0].truncated


def test_a_row_of_prose_is_measured_though_others_have_more_signs(make_trainer):
    tables = [chat("+---+" * 100 + str(number), "So.") for number in range(10)]
    trainer = make_trainer(train_dataset=[chat("the " * 200, "So."), *tables])
    assert 0 in trainer._run.parts.training.longest_prompts.indices
