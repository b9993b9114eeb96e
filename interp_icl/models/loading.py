"""Open a model as a ``TransformerBridge``."""

import copy
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformer_lens import TransformerBridge
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from interp_icl.checks import one_of
from interp_icl.models.adapter import bridged
from interp_icl.models.checkpoints import is_run, load_weights, read_about
from interp_icl.models.small import ModelConfig, SmallTransformer
from interp_icl.models.tunable import Tunable
from interp_icl.settings import from_dict

_DTYPES = {name: getattr(torch, name) for name in ("float32", "float64", "bfloat16", "float16")}


@torch.inference_mode(False)  # weights made in inference mode could never take a gradient
def load_model(
    source: Any,
    *,
    device: str | torch.device = "cpu",
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    tokenizer: Any = None,
    step: int | None = None,
) -> TransformerBridge:
    """Open a decoder-only model, in evaluation mode.

    Args:
        source: A Hugging Face hub id, a local folder, a training run, or a loaded Hugging Face model.
            Bridging rewrites a model, so a loaded one is copied first; the copy shares its weights.
        dtype: float32 by default, whatever the checkpoint holds. A loaded model keeps its own.
        revision: A hub branch, tag or commit.
        tokenizer: Replaces the tokenizer that is stored with the model.
        step: A kept checkpoint of a training run; by default its latest weights.
    """
    if isinstance(dtype, str):
        one_of("dtype", dtype, _DTYPES)
        dtype = _DTYPES[dtype]
    options = {"device": usable_device(device), "dtype": dtype, "tokenizer": copy.deepcopy(tokenizer)}
    if isinstance(source, TransformerBridge):
        raise ValueError("That model is already a TransformerBridge. Pass it to any analysis as it is.")
    if not isinstance(source, torch.nn.Module) and is_run(folder := Path(source).expanduser()):
        if revision is not None or tokenizer is not None:
            raise ValueError(
                "A training run has no revision and no tokenizer. Choose a checkpoint with step=."
            )
        return _load_run(folder, step, options["device"], dtype)
    if step is not None:
        raise ValueError(f"step= is for training runs, and {source} is none. A hub model takes revision=.")
    if isinstance(source, torch.nn.Module):
        config: Any = source.config
        name = config.name_or_path
        require_decoder(config)
        if not name and tokenizer is None:
            raise ValueError("That model was not loaded from a hub or a folder, so pass its tokenizer= too.")
        # New parameter objects over the same storage: a cast or a move then leaves the caller's alone.
        shared = {id(p): torch.nn.Parameter(p.data, p.requires_grad) for p in source.parameters()}
        options["hf_model"] = copy.deepcopy(source, shared)
    else:
        name = str(Path(source).expanduser()) if Path(source).expanduser().is_dir() else os.fspath(source)
        decoder_config(name, revision)
        if tokenizer is None and Path(name).is_dir() and not any(Path(name).glob("*token*")):
            raise ValueError(f"The folder {name} has no tokenizer. Save one there, or pass tokenizer=.")
    with torch.random.fork_rng(devices=[]):  # bridging initialises layers that it then overwrites
        try:
            model = TransformerBridge.boot_transformers(name, revision=revision, **options)
        except SafetensorError as error:
            raise ValueError(f"The weights of {name} are truncated or damaged ({error}).") from None
    model.cfg.revision = revision
    return model.eval()


def _load_run(folder: Path, step: int | None, device: Any, dtype: Any) -> TransformerBridge:
    config = read_about(folder)["config"]
    if "base" in config:
        decoder_config(config["base"], config["revision"])
        tuned = Tunable(config["base"], config["revision"], config["lora"])
        training = load_weights(tuned.original_model, folder, step)
        model = load_model(tuned.merged(), device=device, dtype=dtype, tokenizer=tuned.tokenizer)
    else:
        network = SmallTransformer(from_dict(ModelConfig, config["model"], "[model]"), config["task"]["dim"])
        training = load_weights(network, folder, step)
        model = bridged(network.to(device, dtype), "")
    model.cfg.model_name, model.cfg.training_run = folder.resolve().name, training
    return model


@torch.inference_mode(False)
def untrained_like(model: Any, seed: int = 0) -> TransformerBridge:
    """The same architecture with freshly initialised weights, as a control."""
    inner, weight = model.original_model, next(model.original_model.parameters())
    if isinstance(inner, SmallTransformer):
        fresh = SmallTransformer(inner.shape, inner.reader.dim, seed)
        return bridged(fresh.to(weight), f"untrained {model.cfg.model_name}")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        blank = AutoModelForCausalLM.from_config(copy.deepcopy(inner.config))
    fresh_model = load_model(blank.to(weight), device=weight.device, tokenizer=model.tokenizer)
    fresh_model.cfg.model_name = f"untrained {model.cfg.model_name}"
    return fresh_model


def usable_device(device: str | torch.device) -> torch.device:
    """The device, if this machine has it."""
    try:
        probe = torch.zeros(1, device=device)
        probe.item()
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"Cannot use the device {device!r}: {str(error).splitlines()[0]}") from None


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
