"""Open a model as a ``TransformerBridge``."""

import copy
import os
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from transformer_lens import TransformerBridge
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformer_lens.utilities.multi_gpu import maybe_cast_floating_buffers, maybe_cast_floating_params
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights
from transformers.utils.output_capturing import maybe_install_capturing_hooks

from interp_icl import cluster
from interp_icl.checks import one_of
from interp_icl.models.adapter import bridged
from interp_icl.models.agreement import TOLERANCE, distance
from interp_icl.models.anatomy import hf_config, home_device, weight_like
from interp_icl.models.checkpoints import is_run, load_weights, read_about
from interp_icl.models.pretrained import (
    adapter_base,
    decoder_config,
    pretrained,
    require_decoder,
    stored_tokenizer,
)
from interp_icl.models.small import SmallTransformer
from interp_icl.models.small_config import ModelConfig
from interp_icl.models.sources import sharing_copy, text_decoder, without_peft
from interp_icl.models.tunable import Tunable
from interp_icl.settings import from_dict

_FAITHFUL = 1e-2
DtypeName = Literal["float32", "float64", "bfloat16", "float16"]
_DTYPES = {name: getattr(torch, name) for name in get_args(DtypeName)}


@torch.inference_mode(False)  # weights made in inference mode could never take a gradient
def load_model(
    source: Any,
    *,
    device: str | torch.device | None = None,
    dtype: DtypeName | torch.dtype | None = None,
    revision: str | None = None,
    tokenizer: Any = None,
    step: int | None = None,
    device_map: str | dict[str, Any] | None = None,
    max_memory: dict[Any, Any] | None = None,
    offload_folder: str | os.PathLike[str] | None = None,
) -> TransformerBridge:
    """Open a decoder-only model, in evaluation mode.

    Args:
        source: A Hugging Face hub id, a local folder, an adapter, a training run, or a loaded Hugging Face or
            PEFT model. Of a multimodal model, the language model is taken.
            Bridging rewrites a model, so a loaded one is copied first; the copy shares its weights.
        device, dtype: By default the CPU and float32, whatever the checkpoint holds. A loaded model keeps
            its own.
        revision: A hub branch, tag or commit.
        tokenizer: Replaces the tokenizer that is stored with the model.
        step: A kept checkpoint of a training run; by default its latest weights.
        device_map, max_memory, offload_folder: Spread a hub model or a folder over devices and the disk, as
            in Hugging Face's ``from_pretrained``.
    """
    if isinstance(dtype, str):
        one_of("dtype", dtype, _DTYPES)
        dtype = _DTYPES[dtype]
    device = None if device is None else usable_device(device)
    if isinstance(source, TransformerBridge):
        raise ValueError("That model is already a TransformerBridge. Pass it to any analysis as it is.")
    placement = {"device_map": device_map, "max_memory": max_memory, "offload_folder": offload_folder}
    placement = {key: value for key, value in placement.items() if value is not None}
    if placement and (device_map is None or device is not None):
        raise ValueError("Give either device=, or device_map= with any max_memory= and offload_folder=.")
    if placement and (isinstance(source, torch.nn.Module) or is_run(Path(source).expanduser())):
        raise ValueError("device_map= is for a hub id or a model folder. A loaded model keeps its own map.")
    if not isinstance(source, torch.nn.Module) and is_run(folder := Path(source).expanduser()):
        if revision is not None or tokenizer is not None:
            raise ValueError(
                "A training run has no revision and no tokenizer. Choose a checkpoint with step=."
            )
        return _load_run(folder, step, device, dtype)
    if step is not None:
        raise ValueError(f"step= is for training runs, and {source} is none. A hub model takes revision=.")
    if isinstance(source, torch.nn.Module):
        config: Any = source.config
        name = config.name_or_path
        require_decoder(config)
        if not name and tokenizer is None:
            raise ValueError("That model was not loaded from a hub or a folder, so pass its tokenizer= too.")
        tokenizer = stored_tokenizer(name, revision) if tokenizer is None else tokenizer
        network = sharing_copy(source)
        if dtype:
            maybe_cast_floating_params(network, dtype)
            maybe_cast_floating_buffers(network, dtype)
    else:
        name = str(Path(source).expanduser()) if Path(source).expanduser().is_dir() else os.fspath(source)
        if adapter_base(name, revision) is None:
            decoder_config(name, revision)  # its message comes first
        tokenizer = stored_tokenizer(name, revision) if tokenizer is None else tokenizer
        network = pretrained(name, revision, dtype or torch.float32, **placement)
    if device is not None:
        network = network.to(device)
    model = _faithful_bridge(network.eval(), name, tokenizer)
    model.cfg.revision = revision
    return model


@torch.no_grad()
def _faithful_bridge(source: Any, name: str, tokenizer: Any) -> TransformerBridge:
    """TransformerLens rewrites attention, and silently computes something else for a few settings.

    Its own loader is not used. That one may install packages, and loads a tokenizer again by its name.
    """

    def logits(network: Any) -> torch.Tensor:
        tokens = torch.arange(9)[None] * 7 % network.config.get_text_config().vocab_size
        tokens = tokens.to(home_device(network))
        return network(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits.cpu()

    source.set_attn_implementation("eager")
    expected = logits(source)
    network = text_decoder(without_peft(source)).eval()
    maybe_install_capturing_hooks(network)
    tokenizer_name = tokenizer.name_or_path
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.name_or_path = tokenizer.init_kwargs["name_or_path"] = ""
    kind = type(network).__name__
    config = copy.deepcopy(network.config)
    try:
        with torch.random.fork_rng(devices=[]), no_init_weights():  # it overwrites the layers that it makes
            model = build_bridge_from_module(
                network, kind, hf_config=config, tokenizer=tokenizer, model_name=name
            )
        found = logits(network)
    except (RuntimeError, AssertionError, AttributeError, TypeError, KeyError, ValueError) as error:
        raise ValueError(
            f"TransformerLens cannot bridge this {kind} ({type(error).__name__}: {error})."
        ) from error
    gap = distance(found, expected)
    if gap > max(TOLERANCE[expected.dtype], TOLERANCE[network.dtype], _FAITHFUL):
        raise ValueError(
            f"TransformerLens does not reproduce this {kind}: its logits differ from Hugging "
            f"Face's by {gap:.1e} (relative). Every analysis would be of another model."
        )
    model.tokenizer.name_or_path = tokenizer_name
    return model.eval()


def _load_run(folder: Path, step: int | None, device: Any, dtype: Any) -> TransformerBridge:
    config = read_about(folder)["config"]
    if "base" in config:
        tuned = Tunable(config["base"], config["revision"], config["lora"])
        training = load_weights(tuned.original_model, folder, step)
        model = load_model(tuned.merged(), device=device, dtype=dtype, tokenizer=tuned.tokenizer)
    else:
        shape = from_dict(ModelConfig, config["model"], "[model]")
        network = SmallTransformer(shape, 0 if shape.vocabulary else config["task"]["dim"])
        training = load_weights(network, folder, step)
        model = bridged(network.to(device, dtype), "")
    model.cfg.model_name = folder.resolve().name
    model.cfg.training_run = training
    return model


@torch.inference_mode(False)
def untrained_like(model: Any, seed: int = 0) -> TransformerBridge:
    """The same architecture with freshly initialised weights, as a control."""
    inner = model.original_model
    weight = weight_like(model)
    if isinstance(inner, SmallTransformer):
        fresh = SmallTransformer(inner.shape, inner.dim, seed)
        return bridged(fresh.to(weight), f"untrained {model.cfg.model_name}")
    config = copy.deepcopy(hf_config(model))
    vars(config).pop("quantization_config", None)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        blank = AutoModelForCausalLM.from_config(config)
    fresh_model = load_model(blank.to(weight), device=weight.device, tokenizer=model.tokenizer)
    fresh_model.cfg.model_name = f"untrained {model.cfg.model_name}"
    return fresh_model


def usable_device(device: str | torch.device) -> torch.device:
    """The device, if this machine has it."""
    try:
        probe = torch.zeros(1, device=cluster.own_device(torch.device(device)))
        probe.item()
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"Cannot use the device {device!r}: {str(error).splitlines()[0]}") from None
