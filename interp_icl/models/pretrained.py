"""Open a Hugging Face model, not bridged, with a clear message for what is wrong with it."""

from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)


def pretrained(name: str, revision: str | None, dtype: torch.dtype) -> Any:
    """The model on the CPU. Weights that its files lack would be random, so that is an error."""
    config = decoder_config(name, revision)
    try:
        with torch.random.fork_rng(devices=[]):
            model, report = AutoModelForCausalLM.from_pretrained(
                name, config=config, revision=revision, dtype=dtype, output_loading_info=True
            )
    except SafetensorError as error:
        raise ValueError(f"The weights of {name} are truncated or damaged ({error}).") from None
    if missing := report["missing_keys"]:
        raise ValueError(f"The files of {name} lack {len(missing)} of its weights, such as {min(missing)}.")
    return model


def decoder_config(name: str, revision: str | None) -> Any:
    """A model's config, with a clear message if there is none or it is not a decoder's."""
    try:
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    except (OSError, ValueError) as error:
        at = f" at revision {revision!r}" if revision else ""
        raise ValueError(
            f"Cannot load the model {name!r}{at}. Give a Hugging Face id such as 'openai-community/gpt2' "
            f"or a model or run folder, and check its spelling and access. ({str(error).splitlines()[0]})"
        ) from error
    require_decoder(config)
    return config


def require_decoder(config: Any) -> None:
    """Refuse models that do not predict the next token."""
    kind = config.model_type
    encoder = kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES or kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if encoder or getattr(config, "is_encoder_decoder", False):
        raise ValueError(
            f"{config.name_or_path or 'The model'} is an encoder or encoder-decoder model ({kind}). "
            "In-context analyses need a decoder-only model that predicts the next token, such as GPT-2."
        )
