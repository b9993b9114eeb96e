"""Open a saved result of any kind."""

from pathlib import Path

import interp_icl
from interp_icl.results import storage
from interp_icl.results.base import Result


def load_result(path: str | Path) -> Result:
    """Open a folder written by ``result.save`` or by a command's ``--out``."""
    file = Path(path) / "result.json"
    if not file.is_file():
        raise FileNotFoundError(f"{path} is not a saved result: it has no result.json.")
    about, tensors = storage.read_json(file), storage.read_tensors(file.with_suffix(".safetensors"))
    name = str(about.get("kind"))
    kind = getattr(interp_icl, name) if name in interp_icl.__all__ else None  # type: ignore[attr-defined]
    if not (isinstance(kind, type) and issubclass(kind, Result)):
        raise ValueError(f"{file} holds a {name!r}, which this release does not know. Upgrade.")
    try:
        return kind(**(about["fields"] | tensors))
    except (TypeError, KeyError) as error:
        raise ValueError(f"The result in {path} is incomplete ({error}).") from None
