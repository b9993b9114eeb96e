"""Open a Hugging Face model, not bridged, with a clear message for what is wrong with it."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)
from transformers.utils.peft_utils import find_adapter_config_file


def pretrained(name: str, revision: str | None, dtype: torch.dtype, **placement: Any) -> Any:
    """The model, by default on the CPU. Weights that its files lack would be random, so that is an error."""
    if (base := adapter_base(name, revision)) is not None:
        model = pretrained(base.base_model_name_or_path, base.revision, dtype, **placement)
        places = set(getattr(model, "hf_device_map", {}).values())
        if "disk" in places or ("cpu" in places and len(places) > 1):
            # peft would ignore the map, and can overwrite the files of the base model.
            raise ValueError(
                f"The adapter {name} cannot be put on offloaded weights. Fold it in with peft's "
                "merge_and_unload(), save that model, and load it with this device_map."
            )
        return peft().PeftModel.from_pretrained(model, name, revision=revision)
    config = decoder_config(name, revision)
    causal = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    try:
        with torch.random.fork_rng(devices=[]):
            model, report = (AutoModelForCausalLM if causal else AutoModelForImageTextToText).from_pretrained(
                name, config=config, revision=revision, dtype=dtype, output_loading_info=True, **placement
            )
    except SafetensorError as error:
        raise ValueError(f"The weights of {name} are truncated or damaged ({error}).") from None
    except ImportError as error:
        raise ValueError(f"{name} needs a package that is not installed: {error}") from None
    if missing := report["missing_keys"]:
        raise ValueError(f"The files of {name} lack {len(missing)} of its weights, such as {min(missing)}.")
    return model


def peft() -> Any:
    """The optional package for adapters."""
    try:
        import peft
    except ImportError:
        raise ValueError("Adapters need the peft package: pip install peft") from None
    return peft


def adapter_base(name: str, revision: str | None) -> Any:
    """The config of the adapter that a folder or a hub id holds, if it holds one."""
    try:
        found = find_adapter_config_file(name, revision=revision)
    except (OSError, ValueError):  # reading the model's own config says what is wrong
        return None
    if found is None:
        return None
    config = peft().PeftConfig.from_pretrained(name, revision=revision)
    if not config.base_model_name_or_path:
        raise ValueError(
            f"The adapter {name} does not name its base model. Pass the loaded PeftModel instead."
        )
    return config


def stored_tokenizer(name: str, revision: str | None) -> Any:
    """The tokenizer that is stored with a model or, for an adapter without one, with its base."""
    base = adapter_base(name, revision)
    lacking = Path(name).is_dir() and not any(Path(name).glob("*token*"))
    if not lacking:
        try:
            return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
        except (OSError, ValueError) as error:
            if base is None:
                raise ValueError(f"Cannot load the tokenizer of {name}; pass tokenizer=. ({error})") from None
    if base is None:
        raise ValueError(f"The folder {name} has no tokenizer. Save one there, or pass tokenizer=.")
    return stored_tokenizer(base.base_model_name_or_path, base.revision)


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
    kind = config.get_text_config().model_type
    encoder = kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES or kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if encoder or getattr(config, "is_encoder_decoder", False):
        raise ValueError(
            f"{config.name_or_path or 'The model'} is an encoder or encoder-decoder model ({kind}). "
            "In-context analyses need a decoder-only model that predicts the next token, such as GPT-2."
        )
