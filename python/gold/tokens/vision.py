"""How a model's processor writes an image among its tokens."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from gold.tokens.chat import IMAGE, render
from gold.tokens.markup import Markup

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin


def is_processor(source: Any) -> bool:
    return hasattr(source, "image_processor") and hasattr(source, "tokenizer")


def load_processor(name: str, tokenizer: PreTrainedTokenizerBase, **options: Any) -> Any:
    """With `tokenizer` in place of its own. None for a model that reads no images."""
    from transformers import AutoProcessor

    try:
        processor = AutoProcessor.from_pretrained(os.path.expanduser(name), **options)
    except (OSError, ValueError, ImportError) as error:
        raise ValueError(f"cannot load a processor for images from {name!r}: {error}") from error
    if not is_processor(processor):
        return None
    # transformers hands the options for images to the tokenizer too, and reads them from it at each call.
    for key in options.keys() & processor.image_processor.valid_kwargs.__annotations__.keys():
        tokenizer.init_kwargs[key] = options[key]
    processor.tokenizer = tokenizer
    return processor


class Vision:
    def __init__(self, processor: ProcessorMixin, markup: Markup) -> None:
        self.processor, self._markup = processor, markup
        written = render(processor.tokenizer, [{"role": "user", "content": IMAGE}])
        known = (str(getattr(processor, name, None)) for name in ("image_token", "boi_token"))
        placeholder = next((token for token in known if token in written), None)
        if placeholder is None:
            raise ValueError(f"the chat template of {processor.tokenizer.name_or_path!r} writes no image")
        self.placeholder: str = placeholder
        self._ids: dict[tuple[int, int], list[int]] = {}

    def process(self, images: Sequence[Any], **options: Any) -> Any:
        """As one text, since models take a batch's images in the order of their tokens."""
        text = self.placeholder * len(images)
        return self.processor(text=[text], images=[list(images)], add_special_tokens=False, **options)

    def ids(self, image: Any) -> list[int]:
        """What the processor puts for the placeholder. It depends only on the size."""
        if image.size not in self._ids:
            self._ids[image.size] = [int(id) for id in self.process([image])["input_ids"][0]]
        return self._ids[image.size]

    def text(self, image: Any) -> str:
        return b"".join(self._markup.spellings(self.ids(image))).decode()

    def find(self, ids: list[int], images: Sequence[Any]) -> Iterator[range]:
        """The places of as many of `images` as `ids` hold, in order."""
        start, added = 0, self.processor.tokenizer.added_tokens_decoder
        for own in map(self.ids, images):
            # Line breaks at its ends may have joined the text beside them.
            marked = [at for at, id in enumerate(own) if id in added and added[id].content.strip()]
            block = own[marked[0] : marked[-1] + 1]
            starts = (
                at
                for at in range(start, len(ids))
                if ids[at] == block[0] and ids[at : at + len(block)] == block
            )
            found = next(starts, None)
            if found is None:
                return
            yield range(found, start := found + len(block))
