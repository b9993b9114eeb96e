"""Open a saved result of any kind and any format."""

from pathlib import Path
from typing import Any

import interp_icl
from interp_icl.results import kinds, storage
from interp_icl.results.base import Result


def load_result(path: str | Path) -> Result:
    """Open a folder written by ``result.save`` or by a command's ``--out``.

    A result of your own class opens if the running program has defined that class.
    """
    folder = Path(path).expanduser()
    description = storage.read_description(folder)
    tensors = storage.read_tensors(folder / storage.VALUES)
    name = str(description.get("kind"))
    try:
        if kinds.names_a_user_class(name):
            result: Result = kinds.user_class(name)(**kinds.unpacked(tensors, description["fields"]))
            return result
        kind = _built_in_class(name, folder)
        fields = description["fields"] | tensors
        return kind(**(_from_format_1(name, fields) if description["format"] == 1 else fields))
    except (TypeError, KeyError) as error:
        raise ValueError(f"The result in {path} is incomplete, or its class has changed ({error}).") from None


def _built_in_class(name: str, folder: Path) -> type[Result]:
    kind = getattr(interp_icl, name) if name in interp_icl.__all__ else None  # type: ignore[attr-defined]
    if not (isinstance(kind, type) and issubclass(kind, Result)):
        raise ValueError(f"{folder} holds a {name!r}, which this release does not know. Upgrade.")
    return kind


def _from_format_1(kind: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Format 1 tells rates and losses by their names, and names no condition as the base."""

    def is_rate(name: Any) -> bool:
        return str(name).split(",")[0] in ("accuracy", "label_accuracy", "flip rate", "Rec2FTP")

    settings = fields["settings"]
    added: dict[str, Any] = {}
    if kind == "Comparison":
        added["rates"] = [measure for measure in fields["measures"] if is_rate(measure)]
        added["base"] = None if "method" in settings else fields["conditions"][0]
    if kind == "Lines" and is_rate(fields["labels"][1]) and (fields["values"] >= 0).all():
        added["rates"] = fields["lines"]
    if "metric" in settings:
        metric = settings["metric"]
        inferred = {"lower_is_better": metric in ("kl", "squared_error"), "is_rate": is_rate(metric)}
        added["settings"] = inferred | settings
    return fields | added
