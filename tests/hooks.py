"""The ways in which a user's code can come between the rows and the loss, as arguments of `make_trainer`."""

from torch.utils.data import DataLoader

from gold import GOLDCollator, GOLDTrainer
from support import aligner


class Reversing(GOLDCollator):
    def torch_call(self, rows):
        return {key: values.flip(0) for key, values in super().torch_call(rows).items()}


class OwnLoader(GOLDTrainer):
    def get_train_dataloader(self):
        usual = super().get_train_dataloader()
        rows = [usual.dataset[index] for index in self._run.parts.datasets.training_order(usual.dataset)]
        return self.accelerator.prepare(
            DataLoader(rows, self.args.train_batch_size, collate_fn=self.data_collator)
        )


class Rebuilding(GOLDTrainer):
    def get_batch_samples(self, batches, *arguments):
        return super().get_batch_samples((dict(batch) for batch in batches), *arguments)

    def compute_loss(self, model, inputs, *args, **kwargs):
        return super().compute_loss(model, {**inputs, "weight": inputs["weight"] + 1e-6}, *args, **kwargs)


HOOKS = {
    "a collator subclass": lambda: {
        "data_collator": Reversing(aligner("bytes", "pieces"), max_completion_length=8)
    },
    "a loader": lambda: {"trainer_class": OwnLoader},
    "overridden methods": lambda: {"trainer_class": Rebuilding},
    "dispatch_batches": lambda: {"accelerator_config": {"dispatch_batches": True}},
}
