"""What the host asks of the device: how often it waits, and how many calls a chunk takes."""

import numpy as np
import pytest
import torch
from loss.cases import PLAIN, setup
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TrainerCallback

from gold import GOLDTrainer
from gold.loss import backends, criterion
from gold.models.transfer import to_device
from support import chat, losses, tiny_model
from waiting import DEVICE, counting_waits

triton = pytest.importorskip("triton")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error:gold cannot use its Triton kernels"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"),
]
# Unequal, so that they are packed.
ROWS = [chat("Why is the sky so very blue on a day like this?", "a"), chat("Q", "2")]


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """Runs the CUDA back end anywhere. What Triton's interpreter does with tensors is not counted."""
    seen, bind = [], triton.KernelInterface.__getitem__

    def launch(kernel, grid):
        def run(*arguments, **options):
            seen.append(kernel.__name__)
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                bind(kernel, grid)(*arguments, **options)

        return run

    monkeypatch.setattr(triton.KernelInterface, "__getitem__", launch)
    monkeypatch.setattr(criterion, "backend_for", lambda _, goal: backends.backend_for("cuda", goal))
    return seen


def test_each_kind_of_wait_is_seen():
    layer = nn.Linear(2, 2).to(DEVICE)
    with counting_waits(layer) as waits:
        values = layer(to_device(np.ones((3, 2), np.float32), DEVICE))[1:]
        assert not waits
        values.sum().item()
        values[values > 0]
        values[np.array([0, 1])]
        torch.as_tensor(np.ones(2), device=DEVICE)
        torch.ones(2).to(DEVICE)
    assert len(waits) == 5, waits


@pytest.mark.parametrize(("objective", "batch_size"), [("prefix", 2), ("hybrid", 1)])
def test_a_step_waits_once_however_many_batches_it_has(make_trainer, objective, batch_size):
    marks = []

    class Marking(TrainerCallback):
        def on_step_end(self, *_, **__):
            marks.append(len(waits))

    trainer = make_trainer(
        train_dataset=ROWS * 4,
        objective=objective,
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        logging_steps=100,
        use_cpu=DEVICE.type == "cpu",
        callbacks=[Marking()],
    )
    with counting_waits(trainer.model, trainer.teacher_model) as waits:
        trainer.train()
    # The first step examines the models. The one wait keeps a loss that is not finite from the optimizer.
    step = waits[marks[0] : marks[1]]
    assert len(step) == 1, "\n".join(step)
    assert "signals.py" in step[0]


def test_a_custom_loop_waits_twice_for_a_batch_on_the_device():
    _, batch, loss = setup({"objective": "prefix"}, ROWS)
    models = tiny_model("bytes").to(DEVICE), tiny_model("pieces").to(DEVICE)
    with counting_waits(*models) as waits:
        batch = {key: values.to(DEVICE) for key, values in batch.items()}
        counts = loss.count(batch)
        for _ in range(2):
            waits.clear()
            loss.from_models(*models, batch, counts=counts).backward()
    assert len(waits) == 2, waits


def test_what_a_subclass_changes_on_the_device_is_read_back(make_trainer):
    class Halving(GOLDTrainer):
        def compute_loss(self, model, inputs, **arguments):
            inputs["weight"].mul_(0.5)
            return super().compute_loss(model, inputs, **arguments)

    found = []
    for kind in (GOLDTrainer, Halving):
        trainer = make_trainer(kind, train_dataset=ROWS, max_steps=1, use_cpu=DEVICE.type == "cpu")
        with counting_waits(trainer.model, trainer.teacher_model):
            trainer.train()
        found += losses(trainer)
    assert found[1] == pytest.approx(found[0] / 2, rel=1e-3)


class Calls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("options", PLAIN, ids=str)
def test_a_chunk_makes_at_most_forty_calls(options, launches):
    """Views and kernel launches count, and so do both heads and the gradient."""
    totals = []
    for chunk_size in (100, 1):
        _, batch, loss = setup(options, [chat("Q", "a b")], chunk_size=chunk_size)
        student, teacher = (
            torch.randn(*batch[key].shape, 8, device=DEVICE) for key in ("labels", "teacher_labels")
        )
        head = nn.Linear(8, 810, bias=False, device=DEVICE)
        launches.clear()
        with Calls() as calls:
            loss(student.requires_grad_(), teacher, batch, student_head=head, teacher_head=head)
        totals.append(np.array([calls.count + len(launches), launches.count("describe_rows") / 2]))
    more_calls, more_chunks = totals[1] - totals[0]
    assert more_chunks > 0
    assert more_calls / more_chunks <= 40
