"""What both modes ask of vLLM, and when they send it the weights."""

import math
import warnings
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig

# More would raise inside vLLM's worker, and end the engine.
_MOST_BIASED_IDS = 1024
_LOWEST_BIAS = -100.0
_UNSENT_RULES = (
    *("bad_words_ids", "begin_suppress_tokens", "sequence_bias", "stop_strings", "no_repeat_ngram_size"),
    *("min_new_tokens", "min_length", "forced_bos_token_id", "forced_eos_token_id"),
    *("epsilon_cutoff", "eta_cutoff", "top_h", "exponential_decay_length_penalty"),
)
# These do nothing at 1.
_UNSENT_FACTORS = ("typical_p", "encoder_repetition_penalty", "guidance_scale", "num_beams")


class SamplingRequest(NamedTuple):
    prompt: list[int]
    settings: dict[str, Any]
    """Under the names that `SamplingParams` and the completions endpoint share."""


def sampling_requests(
    prompts: list[list[int]], config: GenerationConfig, regex: str | None, context: int
) -> list[SamplingRequest]:
    """One request for each prompt, with a seed from torch's generator."""
    suppressed = config.suppress_tokens or ()
    if len(suppressed) > _MOST_BIASED_IDS:
        raise ValueError(
            f"the student's head has {len(suppressed)} ids that the teacher lacks, but vLLM can suppress "
            f"only {_MOST_BIASED_IDS}: resize the student's embeddings"
        )
    longest = max(map(len, prompts), default=0)
    if longest + config.max_new_tokens > context:
        advice = "raise vllm_max_model_length or the server's --max-model-len, or lower max_length"
        if longest >= context:
            raise ValueError(f"a prompt of {longest} tokens fills vLLM's context of {context}: {advice}")
        warnings.warn(f"vLLM's context of {context} tokens cuts completions short: {advice}", stacklevel=2)
    stops = config.eos_token_id
    # Whatever is left out, a server takes from its own model's generation config.
    settings = {
        "temperature": config.temperature if config.do_sample else 0.0,
        "top_p": config.top_p or 1.0,
        "top_k": config.top_k or 0,
        "min_p": config.min_p or 0.0,
        "repetition_penalty": config.repetition_penalty or 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "watermarking": False,
        "ignore_eos": True,
        "stop_token_ids": [stops] if isinstance(stops, int) else list(stops or ()),
        "logit_bias": dict.fromkeys(suppressed, _LOWEST_BIAS) or None,
        "structured_outputs": {"regex": regex} if regex else None,
        "logprobs": 0,
    }
    seeds = torch.randint(2**62, (len(prompts),)).tolist()
    return [
        SamplingRequest(
            prompt,
            {**settings, "seed": seed, "max_tokens": min(config.max_new_tokens, context - len(prompt))},
        )
        for prompt, seed in zip(prompts, seeds, strict=True)
    ]


def refuse_unsent_settings(config: GenerationConfig) -> None:
    """Raises if a user has given the student's `config` a rule that `sampling_requests` does not pass on."""
    unsent = [name for name in _UNSENT_RULES if getattr(config, name, None)]
    unsent += [name for name in _UNSENT_FACTORS if getattr(config, name, None) not in (None, 1)]
    if unsent:
        raise ValueError(f"vLLM is not sent generation_config.{unsent[0]}. Unset it, or turn use_vllm off")


def scoring_request(prompt: list[int], completion: list[int], context: int) -> SamplingRequest:
    """Reads a completion back, for when a pattern or the server has altered its log-probabilities."""
    # vLLM always samples a token, and needs room for it.
    ids = (prompt + completion)[: context - 1]
    return SamplingRequest(ids, {"prompt_logprobs": 0, "max_tokens": 1, "temperature": 0.0})


def completion_scores(scores: list[float], completion: list[int]) -> list[float]:
    """`scores`, with NaN for a last token that `scoring_request` had no room for."""
    return scores + [math.nan] * (len(completion) - len(scores))


def is_sync_due(step: int, synced_step: int | None, frequency: int) -> bool:
    """Periods are counted from step 0, so that a resumed run syncs where an unbroken one does."""
    return synced_step is None or step // frequency != synced_step // frequency
