"""Files on disk: tensors in safetensors, everything else in JSON. Nothing is pickled."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

FORMAT = 1
PROGRESS = ".progress"
"""The folder inside ``--out`` that holds unfinished sweeps."""
_WRITING = ".writing-"


def write(folder: Path, stem: str, tensors: dict[str, Tensor], about: dict[str, Any]) -> None:
    """Write ``stem.json`` and ``stem.safetensors``."""
    folder.mkdir(parents=True, exist_ok=True)
    text = json.dumps({"format": FORMAT} | about, indent=2, ensure_ascii=False)
    (folder / f"{stem}.json").write_text(text + "\n", encoding="utf-8")
    save_file(
        {name: t.detach().cpu().contiguous().clone() for name, t in tensors.items()},
        folder / f"{stem}.safetensors",
    )
    shutil.copymode(folder / f"{stem}.json", folder / f"{stem}.safetensors")  # safetensors makes it private


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON file of ours, refusing a newer format."""
    try:
        about = json.loads(path.read_text(encoding="utf-8"))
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


def check_free(folder: Path, overwrite: bool) -> None:
    """Refuse a folder that is in use or cannot be made. Call it before the work, not only after."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise FileExistsError(f"{nearest} is a file, and the output is a folder. Choose another path.")
    if not overwrite and any(not path.name.startswith((PROGRESS, _WRITING)) for path in folder.glob("*")):
        raise FileExistsError(
            f"{folder} already exists. Choose another folder, or overwrite it (--overwrite)."
        )
    tempfile.TemporaryFile(dir=nearest).close()


@contextmanager
def staged(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Yield an empty folder whose files move into ``folder`` once all of them are written.

    A failure on the way leaves what was there. Overwriting replaces files of the same name only.
    """
    check_free(folder, overwrite)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_WRITING, dir=folder) as scratch:
        yield Path(scratch)
        for path in [path for path in Path(scratch).rglob("*") if path.is_file()]:
            target = folder / path.relative_to(scratch)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)
