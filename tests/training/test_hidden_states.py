"""With varied prompts, the student also learns to hold what the teacher's last hidden states do."""

import pytest
import torch
from accelerate import PartialState
from peft import LoraConfig
from torch.nn.functional import layer_norm

from gold.loss.hidden_states import Probe, StatePairs
from support import ONE_SGD_STEP, demo_rows, losses, save_model, weights
from training.test_varied_prompts import BARE, RUN, Stop, chosen

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _one_process():
    """A trainer would have told accelerate how many there are."""
    PartialState(cpu=True)


def term(probe, *batch):
    probe.survey([StatePairs(*batch)])
    return probe(StatePairs(*batch))


def test_a_probe_finds_a_linear_map_whatever_the_features_means_and_sizes():
    generator, probe = torch.Generator().manual_seed(1), Probe(64, 8)
    mixing, errors = torch.randn(64, 8, generator=generator), []
    for _ in range(200):
        student = torch.randn(256, 64, generator=generator)
        errors.append(term(probe, 300 + 20 * student, 5 * student @ mixing - 40, torch.full([256], 1 / 256)))
        probe.update()
    assert errors[0] > 1
    assert errors[-1] < 0.05


@pytest.mark.parametrize("sizes", [[9], [1, 5, 0, 3]])
def test_the_students_gradient_is_that_of_the_definition(sizes):
    generator, probe = torch.Generator().manual_seed(2), Probe(6, 4)
    student, teacher, shares = (torch.rand(9, *width, generator=generator) for width in ([6], [4], []))
    inputs, targets = (layer_norm(each.T, [9], eps=1e-6).T for each in (student.requires_grad_(), teacher))
    expected = (inputs @ probe.weight - targets).square().mean(dim=1) @ shares
    batches = list(map(StatePairs, student.split(sizes), teacher.split(sizes), shares.split(sizes)))
    probe.survey(batches)
    found = sum(map(probe, batches))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, student), torch.autograd.grad(expected, student))


@pytest.mark.filterwarnings("ignore:the column")
@pytest.mark.parametrize("feature", ["plain", "teachers", "adapter"])
def test_accumulation_gives_the_same_steps(make_trainer, teacher, tmp_path, feature):
    settings = ONE_SGD_STEP | {"max_steps": 3, "learning_rate": 1e-3, "hidden_state_weight": 10.0}
    settings["train_dataset"] = [
        row | {"teacher_id": "aab"[at % 3]} for at, row in enumerate(demo_rows()[:20])
    ]
    if feature == "teachers":
        settings["teacher_model"] = {
            "a": teacher,
            "b": save_model(tmp_path / "wide", "bytes", hidden_size=48),
        }
    changes = []
    for size in (8, 4, 1):
        adapter = {"peft_config": LoraConfig()} if feature == "adapter" else {}
        sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 8 // size}
        trainer = make_trainer(**settings | sizes | adapter)
        before = weights(trainer.model)
        trainer.train()
        changes.append(weights(trainer.model) - before)
    assert all((change - changes[0]).norm() < 1e-2 * changes[0].norm() for change in changes[1:])


@pytest.mark.parametrize("teacher_states", [None, torch.full((4, 3), torch.inf)], ids=["no row", "overflow"])
def test_a_step_with_nothing_to_learn_leaves_the_probe_as_it_is(teacher_states):
    probe = Probe(2, 3)
    if teacher_states is not None:
        term(probe, torch.eye(4, 2), teacher_states, torch.ones(4))
    probe.update()
    assert torch.equal(probe.weight, Probe(2, 3).weight)


def test_both_models_states_are_taken_where_they_have_read_the_same_text(make_trainer, student, monkeypatch):
    pairs, usual = [], Probe.forward
    monkeypatch.setattr(Probe, "forward", lambda *given: pairs.append(given[1]) or usual(*given))
    options = {"teacher_model": student, "uld_crossentropy_weight": 1.0, "max_steps": 1}
    make_trainer(**options, hidden_state_weight=3.0).train()
    ((own, teachers, shares),) = pairs
    torch.testing.assert_close(own.detach(), teachers, atol=1e-4, rtol=0)
    assert shares.sum().item() == pytest.approx(3)


def test_the_term_moves_the_student_but_is_not_in_the_reported_loss(make_trainer):
    plain, matching = (make_trainer(hidden_state_weight=weight, max_steps=1) for weight in (0.0, 10.0))
    plain.train()
    matching.train()
    assert losses(matching) == losses(plain)
    assert not torch.equal(weights(matching.model), weights(plain.model))


def test_it_is_chosen_with_varied_prompts_alone(student, teacher, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = [{}, {"vary_prompts": 0.0}, {"objective": "sft"}, {"defaults": "trl"}]
    assert [chosen(student, teacher, BARE, **each).hidden_state_weight for each in settings] == [10, 0, 0, 0]


def test_a_teacher_without_weights_in_the_process_has_no_states(make_trainer, served):
    remote = {"teacher_model": None, "teacher_model_server_url": served.url}
    assert make_trainer(**RUN, **remote).args.hidden_state_weight == 0
    with pytest.raises(ValueError, match="hidden_state_weight needs a teacher that teaches"):
        make_trainer(**remote, hidden_state_weight=1.0)


def test_a_run_with_two_teachers_and_an_adapter_resumes_exactly(make_trainer, teacher, tmp_path):
    teachers = {"a": teacher, "b": save_model(tmp_path / "wide", "bytes", seed=2, hidden_size=48)}
    rows = [row | {"teacher_id": "ab"[number % 2]} for number, row in enumerate(BARE)]
    run = RUN | {"teacher_model": teachers, "train_dataset": rows, "peft_config": LoraConfig()}
    whole = make_trainer(**run, output_dir=str(tmp_path / "whole"))
    whole.train()
    make_trainer(**run, callbacks=[Stop(4)]).train()
    assert len(list(tmp_path.glob("run/checkpoint-4/probes/*.safetensors"))) == 2
    resumed = make_trainer(**run)
    resumed.train(resume_from_checkpoint=True)
    assert torch.equal(weights(resumed.model), weights(whole.model))
