"""The part of the trainer that pushes to the hub."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers.trainer
from transformers import Trainer

from gold.config import GOLDConfig
from gold.tokens.adapters import BASE
from gold.training.run import folder, hub, record


class PushingTrainer(Trainer):
    """A `Trainer` that guards its branch, and whose model card names the teacher."""

    args: GOLDConfig
    _record: record.Record
    _owns_branch = False

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        with self.args._being_saved(), self._without_completions():
            super()._push_from_checkpoint(checkpoint_folder)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        if self.args.hub_revision is not None or self.args.push_to_hub_revision:
            if self.hub_model_id is None:
                self.init_hf_repo(**{name: kwargs[name] for name in ("token", "private") if name in kwargs})
            self._open_branch(kwargs.get("token"))
        with self._without_completions():
            return super().push_to_hub(*args, **kwargs)

    @contextmanager
    def _without_completions(self) -> Iterator[None]:
        """They quote the training data. Trainer has no option for the files that it leaves out."""
        usual = vars(transformers.trainer)["hf_api"]

        def api() -> Any:
            client = copy.copy(usual())
            client.upload_folder = upload_folder
            return client

        def upload_folder(ignore_patterns: Any = (), **options: Any) -> Any:
            private = [] if self.args.push_completions else list(folder.QUOTING)
            # It belongs to the link to the base's weights, which stays here.
            private += ["config.json"] * (Path(self.args.output_dir) / BASE).exists()
            return usual().upload_folder(ignore_patterns=[*ignore_patterns, *private], **options)

        vars(transformers.trainer)["hf_api"] = api
        try:
            yield
        finally:
            vars(transformers.trainer)["hf_api"] = usual

    def _open_branch(self, token: str | None = None) -> None:
        args = self.args
        is_guarded = (
            args.push_to_hub_revision or args.hub_model_revision != "main"
        ) and not self._owns_branch
        if self.is_world_process_zero() and (is_guarded or args.hub_revision is not None):
            hub.open_branch(
                self.hub_model_id,
                args.hub_revision or "main",
                token or args.hub_token,
                may_replace=args.overwrite_hub_revision or not is_guarded,
            )
        self._owns_branch = True

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero():
            hub.add_to_card(Path(self.args.output_dir) / "README.md", self._record)
