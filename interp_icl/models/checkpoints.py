"""The files of a run folder that hold its settings and weights."""

import json
import os
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor

from interp_icl.models.small import ModelConfig, SmallTransformer
from interp_icl.results.storage import FORMAT, read_json, read_tensors
from interp_icl.settings import from_dict

ABOUT = "run.json"
LATEST = "model.safetensors"
"""The newest weights, and under ``TRAINER`` what resuming needs. One file, so that they always agree."""
TRAINER = "trainer/"


def is_run(folder: Path) -> bool:
    return (folder / ABOUT).is_file()


def kept_path(folder: Path, step: int) -> Path:
    return folder / "checkpoints" / f"step-{step:07d}.safetensors"


def kept_steps(folder: Path) -> list[int]:
    """The steps whose weights were kept."""
    return sorted(int(path.stem[5:]) for path in folder.glob("checkpoints/step-[0-9]*.safetensors"))


def write_whole(path: Path, content: bytes) -> None:
    """Replace a file so that a kill, a full disk or a power cut leaves the old one or the new one."""
    path.parent.mkdir(exist_ok=True)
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
    if missing := missing or {"model", "task", "optimizer", "shots"} - set(about["config"]):
        raise ValueError(f"{folder / ABOUT} is damaged: it lacks {min(missing)!r}.")
    return about


def restore(network: SmallTransformer, path: Path) -> dict[str, Tensor]:
    """Load a checkpoint's weights, all of them and no others. Returns its trainer's state."""
    if not path.is_file():
        raise FileNotFoundError(f"The checkpoint {path} is missing.")
    tensors, expected = read_tensors(path), network.state_dict()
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
    network.load_state_dict(weights)
    return {name.removeprefix(TRAINER): tensor for name, tensor in tensors.items() if name not in weights}


def load_network(folder: Path, step: int | None) -> tuple[SmallTransformer, dict[str, Any]]:
    """A run's network, at its latest or a kept step, and what results record of its training."""
    about = read_about(folder)
    config = about["config"]
    if step is not None and step not in kept_steps(folder):
        raise ValueError(f"{folder} did not keep step {step}. It kept: {kept_steps(folder) or 'none'}.")
    network = SmallTransformer(from_dict(ModelConfig, config["model"], "[model]"), config["task"]["dim"])
    state = restore(network, folder / LATEST if step is None else kept_path(folder, step))
    return network, config | {"step": int(state["step"])} | {
        key: about[key] for key in ("first_step", "parent")
    }
