"""The two files of a result: tensors in safetensors, everything else in JSON. Nothing is pickled."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

FORMAT = 2
VALUES = "result.safetensors"
DESCRIPTION = "result.json"


def as_json(data: Any, indent: int | None = None) -> str:
    """JSON text, in which NumPy's and torch's numbers are plain ones."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray | Tensor):
            return value.tolist()
        raise ValueError(f"A {type(value).__name__} cannot be stored. Use numbers, text, lists and dicts.")

    return json.dumps(data, indent=indent, ensure_ascii=False, default=plain)


def write_result(folder: Path, tensors: dict[str, Tensor], about: dict[str, Any]) -> None:
    """The file of values holds the description too, so that no kill can part them."""
    folder.mkdir(parents=True, exist_ok=True)
    description = as_json({"format": FORMAT} | about, indent=2) + "\n"
    (folder / DESCRIPTION).write_text(description, encoding="utf-8")
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    try:
        save_file(copies, folder / VALUES, metadata={DESCRIPTION: description})
    except SafetensorError as error:
        raise OSError(str(error)) from None
    shutil.copymode(folder / DESCRIPTION, folder / VALUES)  # safetensors makes it private


def read_description(folder: Path) -> dict[str, Any]:
    """A result's kind and fields. Format 1 has them in the JSON file only."""
    beside = read_json(folder / DESCRIPTION) if (folder / DESCRIPTION).is_file() else {}
    description = description_inside(folder / VALUES) or beside
    if not description:
        raise FileNotFoundError(f"{folder} is not a saved result: it has no {DESCRIPTION}.")
    return description


def description_inside(path: Path) -> dict[str, Any]:
    """The description in a file of values, or nothing."""
    try:
        with safe_open(path, "pt") as values:
            text = (values.metadata() or {}).get(DESCRIPTION)
    except (OSError, SafetensorError):  # reading the values says what is wrong
        return {}
    return {} if text is None else _parsed(text.encode(), path)


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON file of ours, refusing a newer format."""
    return _parsed(path.read_bytes(), path)


def _parsed(content: bytes, path: Path) -> dict[str, Any]:
    try:
        about = json.loads(content)
        newer = about["format"] > FORMAT
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged or was not written by interp_icl ({error}).") from None
    if newer:
        raise ValueError(
            f"{path} has format {about['format']}, and this release reads up to {FORMAT}. Upgrade."
        )
    return dict(about)


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Read a safetensors file into memory of its own."""
    try:
        return {name: tensor.clone() for name, tensor in load_file(path).items()}
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged ({error}).") from None
