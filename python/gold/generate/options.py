"""The flags of `gold generate`."""

import json
from dataclasses import dataclass
from typing import Annotated, Any

from transformers import GenerationConfig

from gold.options.data import ColumnOptions
from gold.options.fields import (
    Finite,
    Length,
    NonNegative,
    NonNegativeInt,
    OneOf,
    OptionalDtype,
    Positive,
    PositiveInt,
    PositiveShare,
    Reasoning,
    Share,
    check_bounds,
    option,
    refuse_without,
)
from gold.options.sampling import MOST_NEW_PROMPTS, NewPromptOptions, check_weights
from gold.options.teachers import ServerOptions

LOCAL_TOP_K = 32
_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
SAMPLING = tuple(_NEUTRAL)


@dataclass
class GenerateOptions(ServerOptions, NewPromptOptions, ColumnOptions):
    teacher_model_name_or_path: str | None = option(None, "The teacher, or its name on the server.")
    teacher_model_revision: str | None = option(None, "The teacher's branch, tag or commit.")
    teacher_tokenizer_name_or_path: str | None = option(None, "The teacher's tokenizer. Unset: its own.")
    teacher_model_init_kwargs: dict[str, Any] | str | None = option(None, "from_pretrained arguments.")
    teacher_server_api: Annotated[str, OneOf("auto", "vllm", "chat")] = option(
        "auto", "vllm, chat for any OpenAI-compatible server, or auto."
    )
    dtype: OptionalDtype = option(
        None, "auto, float32, bfloat16 or float16. Unset: auto, but float32 on a CPU."
    )
    trust_remote_code: bool = option(False, "Let the teacher and its tokenizer run their own code.")
    use_vllm: bool = option(False, "Run the teacher in vLLM, in this process.")
    vllm_engine_kwargs: dict[str, Any] | str | None = option(None, "More arguments for vllm.LLM.")

    dataset_name: str | None = option(None, "A hub name, a folder or a file.")
    dataset_config: str | None = option(None, "The configuration of a hub data set.")
    dataset_splits: list[str] | None = option(None, "The splits to store. Unset: all.")
    output_dir: str | None = option(None, "The store. The same command goes on where an earlier one stopped.")

    varied_prompts: NonNegativeInt = option(0, "How many variations of the data's prompts to add.")
    seq_kd: bool = option(False, "Have the teacher answer even the rows that have a completion.")
    reasoning: Reasoning = option(
        None, "drop stores the answers without it, and keep_unfinished even if all are cut off in it."
    )
    temperature: NonNegative | None = option(None, "For sampling. 0 is greedy. Unset: the teacher's own.")
    top_p: PositiveShare | None = option(None, "For sampling. Unset: the teacher's own.")
    top_k: NonNegativeInt | None = option(None, "For sampling. 0 is no limit. Unset: the teacher's own.")
    min_p: Share | None = option(None, "For sampling. Unset: the teacher's own.")
    repetition_penalty: Positive | None = option(None, "Unset: the teacher's own.")
    max_completion_length: PositiveInt = option(512, "The most tokens to sample for a prompt.")
    max_length: Length = option(4096, "The most tokens that the teacher reads at a time.")
    seed: NonNegativeInt = option(42, "For sampling.")
    batch_size: PositiveInt | None = option(None, "Rows at a time. Unset: 16, or 256 with vLLM.")

    teacher_top_k: PositiveInt | None = option(
        None, "The most entries to store for a token. Unset: 32, or 20 if served."
    )
    teacher_top_mass: PositiveShare = option(
        1.0, "Store fewer entries where they hold this much probability."
    )

    reward_funcs: list[str] | None = option(
        None, "Functions that filter the teacher's answers, as file.py:function."
    )
    reward_weights: list[float] | None = option(None, "One for each of those. Unset: 1 each.")
    min_reward: Finite | None = option(
        None, "Keep the answers with at least this reward. Unset: any above 0."
    )

    def __post_init__(self) -> None:
        if self.output_dir is None:
            raise ValueError("--output_dir is required")
        if self.dataset_name is None and not self.task_description:
            raise ValueError("--dataset_name is required, or else --task_description with --new_prompts")
        if str(self.teacher_model_name_or_path).lstrip().startswith("{"):
            raise ValueError("a store has one teacher. Write one for each, and name them all in `gold train`")
        check_bounds(self)
        self.check_server_options()
        self.check_context_options()
        self._check_more_prompts()
        refuse_without(self, "images, which a store cannot hold", ["image_folder", "fetch_images"])
        check_weights(self.reward_weights)
        if not self.reward_funcs:
            refuse_without(self, "reward_funcs", ["reward_weights", "min_reward"])
        if self.temperature == 0:
            refuse_without(self, "a temperature above 0", ["top_p", "top_k", "min_p"])
        if self.teacher_model_server_url:
            local = ["use_vllm", "dtype", "teacher_model_init_kwargs"]
            refuse_without(self, "a teacher in this process, but teacher_model_server_url is set", local)
        elif self.teacher_model_name_or_path is None:
            raise ValueError("--teacher_model_name_or_path or --teacher_model_server_url is required")
        else:
            refuse_without(self, "teacher_model_server_url", ["teacher_server_api"])
        if self.use_vllm:
            refuse_without(
                self, "transformers: for vLLM, use vllm_engine_kwargs", ["teacher_model_init_kwargs"]
            )
        else:
            refuse_without(self, "use_vllm", ["vllm_engine_kwargs"])

    def _check_more_prompts(self) -> None:
        self.check_new_prompt_options()
        if self.varied_prompts > MOST_NEW_PROMPTS:
            raise ValueError(f"varied_prompts is over the limit of {MOST_NEW_PROMPTS:,}")
        if self.dataset_name is None:
            refuse_without(self, "dataset_name", ["varied_prompts", "dataset_config", "dataset_splits"])
        if self.adds_prompts and self.reward_funcs:
            raise ValueError(
                "new_prompts and varied_prompts cannot be used with reward_funcs: the columns that those "
                "read belong to a row's own prompt"
            )

    @property
    def adds_prompts(self) -> bool:
        return bool(self.new_prompts or self.varied_prompts)

    def keywords(self, name: str) -> dict[str, Any]:
        value = getattr(self, name) or {}
        try:
            return {**(json.loads(value) if isinstance(value, str) else value)}
        except (ValueError, TypeError):
            raise ValueError(f"{name} must be a JSON object, got {value!r:.80}") from None

    @property
    def teacher_options(self) -> dict[str, Any]:
        revision = {"revision": self.teacher_model_revision} if self.teacher_model_revision else {}
        return {
            "trust_remote_code": self.trust_remote_code,
            **self.keywords("teacher_model_init_kwargs"),
            **revision,
        }

    @property
    def given_sampling(self) -> dict[str, Any]:
        return {name: value for name in SAMPLING if (value := getattr(self, name)) is not None}

    def sampling(self, own: GenerationConfig) -> dict[str, Any]:
        """The flags over the teacher's `own` settings. It is greedy unless either asks for sampling."""
        given = self.given_sampling
        settings = _NEUTRAL | {name: getattr(own, name) for name in SAMPLING if getattr(own, name)} | given
        if not (own.do_sample or given.keys() - {"repetition_penalty"}) or settings["temperature"] == 0:
            return {"temperature": 0.0, "repetition_penalty": settings["repetition_penalty"]}
        return settings
