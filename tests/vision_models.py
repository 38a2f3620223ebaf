"""Tiny vision models of three architectures, each with another tokenizer, and pictures for them."""

import copy

import torch
import transformers
from families import TEMPLATES, family
from PIL import Image, ImageDraw

from support import tokenizer

TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER = {**TEXT, "num_hidden_layers": 1, "image_size": 32, "patch_size": 8, "initializer_range": 0.3}


def picture(colour, size=(40, 40)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).ellipse((4, 4, 30, 30), colour)
    return image


def _text(kind, tokens, **more):
    sizes = {**TEXT, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.3, **more}
    return {"model_type": kind, "vocab_size": len(tokens), "pad_token_id": None, **sizes}


def _idefics3():
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}, "image_seq_len": 4}
    tokens, pictures = copy.deepcopy(tokenizer("bytes")), transformers.Idefics3ImageProcessor(**sizes)
    tokens.add_tokens(
        [f"<row_{a}_col_{b}>" for a in (1, 2) for b in (1, 2)] + ["<global-img>"], special_tokens=True
    )
    template = TEMPLATES["smolvlm_v2"].read_text("utf-8")
    processor = transformers.Idefics3Processor(pictures, tokens, image_seq_len=4, chat_template=template)
    config = transformers.Idefics3Config(
        text_config=_text("llama", tokens),
        vision_config=TOWER,
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    return processor, config


def _llava():
    """Its template takes only parts."""
    tokens = copy.deepcopy(tokenizer("pieces"))
    tokens.add_tokens(["<image>"], special_tokens=True)
    pictures = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    template = TEMPLATES["llava_next"].read_text("utf-8")
    processor = transformers.LlavaProcessor(
        pictures, tokens, 8, "default", template, num_additional_image_tokens=1
    )
    tower = {**TOWER, "model_type": "clip_vision_model"}
    config = transformers.LlavaConfig(
        text_config=_text("llama", tokens),
        vision_config=tower,
        image_token_id=processor.image_token_id,
        vision_feature_layer=-1,
    )
    return processor, config


def _gemma3():
    """An image's tokens attend to each other both ways, which the model learns from their types."""
    marks = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
    tokens = transformers.PreTrainedTokenizerFast(
        tokenizer_object=copy.deepcopy(family("gemma3").backend_tokenizer),
        bos_token="<bos>",
        eos_token="<|eos|>",
        extra_special_tokens=marks,
    )
    pictures = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    processor = transformers.Gemma3Processor(pictures, tokens, TEMPLATES["gemma3"].read_text("utf-8"), 4)
    config = transformers.Gemma3Config(
        text_config=_text("gemma3_text", tokens),
        vision_config=TOWER,
        mm_tokens_per_image=4,
        tie_word_embeddings=False,
        image_token_index=tokens.image_token_id,
        initializer_range=0.3,
    )
    return processor, config


def save_qwen3_5(folder):
    """A multimodal model that has another class for text alone. Its real processor needs torchvision."""
    tokens = tokenizer("bytes")
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    text = _text("qwen3_5_text", tokens, layer_types=["linear_attention", "full_attention"], **heads)
    sizes = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "vocab_size": len(tokens) + 8}
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(
        text_config=text | sizes, vision_config={**tower, "patch_size": 4, "num_position_embeddings": 16}
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokens.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"patch_size": 4}')
    return str(folder)


def save_vision_model(folder, kind):
    processor, config = {"idefics3": _idefics3, "llava": _llava, "gemma3": _gemma3}[kind]()
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for weight in (weight for name, weight in model.named_parameters() if "mm_input_projection" in name):
        torch.nn.init.normal_(weight, std=0.3)
    model.generation_config.eos_token_id = processor.tokenizer.eos_token_id
    for part in (model, processor):
        part.save_pretrained(folder / kind)
    return str(folder / kind)
