"""The files of a run folder that hold its settings and weights."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn

from interp_icl.results.storage import FORMAT, read_json, read_tensors

ABOUT = "run.json"
LATEST = "model.safetensors"
"""The newest weights, and under ``TRAINER`` what resuming needs. One file, so that they always agree."""
TRAINER = "trainer/"
_FROZEN = "sample of the frozen weights"


def is_run(folder: Path) -> bool:
    return (folder / ABOUT).is_file()


def kept_path(folder: Path, step: int) -> Path:
    return folder / "checkpoints" / f"step-{step:07d}.safetensors"


def kept_steps(folder: Path) -> list[int]:
    """The steps whose weights were kept."""
    return sorted(int(path.stem[5:]) for path in folder.glob("checkpoints/step-[0-9]*.safetensors"))


def write_whole(path: Path, content: bytes) -> None:
    """Replace a file so that a kill, a full disk or a power cut leaves the old one or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(
            error.errno, f"Cannot write {path}: {error.strerror}. What was saved before is whole."
        ) from None
    finally:
        partial.unlink(missing_ok=True)


def write_about(folder: Path, about: dict[str, Any]) -> None:
    write_whole(folder / ABOUT, json.dumps({"format": FORMAT} | about, indent=2).encode() + b"\n")


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    write_whole(path, save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}))


def read_about(folder: Path) -> dict[str, Any]:
    """The run's ``config``, and the ``first_step`` and ``parent`` that it started from."""
    if not is_run(folder):
        raise FileNotFoundError(f"{folder} is not a training run: it has no {ABOUT}.")
    about = read_json(folder / ABOUT)
    missing = {"config", "first_step", "parent"} - set(about)
    config = set(about.get("config", ()))
    needed = {"optimizer", "shots"}
    needed |= {"lora", "revision", "scheme", "tasks"} if "base" in config else {"model", "task"}
    if missing := missing or needed - config:
        raise ValueError(f"{folder / ABOUT} is damaged: it lacks {min(missing)!r}.")
    return about


def weight_sample(weights: Iterable[Tensor]) -> Tensor:
    """Some entries of each, to tell one model from another."""
    samples = []
    for weight in weights:
        places = torch.arange(16, device=weight.device) * 1_000_003 % weight.numel()
        samples.append(weight.detach().take(places).cpu().double())
    return torch.cat(samples)


def stored_weights(network: nn.Module) -> dict[str, Tensor]:
    """The weights that are trained, and a sample of any others."""
    trained: dict[str, Tensor] = {
        name: weight for name, weight in network.named_parameters() if weight.requires_grad
    }
    frozen = [weight for weight in network.parameters() if not weight.requires_grad]
    return trained | ({_FROZEN: weight_sample(frozen)} if frozen else {})


def restore(network: nn.Module, path: Path) -> dict[str, Tensor]:
    """Load a checkpoint's weights, all of them and no others. Returns its trainer's state."""
    if not path.is_file():
        raise FileNotFoundError(f"The checkpoint {path} is missing.")
    tensors = read_tensors(path)
    expected = stored_weights(network)
    weights = {name: tensor for name, tensor in tensors.items() if not name.startswith(TRAINER)}
    for name in sorted(expected.keys() | weights.keys()):
        if name not in weights:
            raise ValueError(f"{path} lacks the weight {name!r}.")
        if name not in expected or weights[name].shape != expected[name].shape:
            raise ValueError(f"The weight {name!r} in {path} does not fit the model that {ABOUT} describes.")
        if not weights[name].isfinite().all():
            raise ValueError(f"The weight {name!r} in {path} has NaN or infinite values.")
    if f"{TRAINER}step" not in tensors:
        raise ValueError(f"{path} does not say which step it is from.")
    if _FROZEN in weights and not torch.equal(weights[_FROZEN], expected[_FROZEN]):
        raise ValueError(f"The base model has changed since {path} was trained. Set its revision in {ABOUT}.")
    network.load_state_dict(weights, strict=False)
    return {name.removeprefix(TRAINER): tensor for name, tensor in tensors.items() if name not in weights}


def load_weights(network: nn.Module, folder: Path, step: int | None) -> dict[str, Any]:
    """Load a run's latest weights, or a kept step's. Returns what results record of its training."""
    about = read_about(folder)
    if step is not None and step not in kept_steps(folder):
        raise ValueError(f"{folder} did not keep step {step}. It kept: {kept_steps(folder) or 'none'}.")
    state = restore(network, folder / LATEST if step is None else kept_path(folder, step))
    history = {"step": int(state["step"]), "first_step": about["first_step"], "parent": about["parent"]}
    record: dict[str, Any] = about["config"] | history
    if "tasks" in record:
        record["tasks"] = list(record["tasks"])
    return record
