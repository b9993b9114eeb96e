"""Several results that answer one question, and the folder that holds them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from interp_icl.results import storage
from interp_icl.results.base import Result
from interp_icl.views.pages import fragment, page
from interp_icl.views.tables import write_csv

_PARTS = "parts.json"


@dataclass(frozen=True, repr=False)
class Report:
    """Named results in reading order. ``main`` names the one that ``load_result`` finds in the folder."""

    title: str
    results: dict[str, Result]
    main: str

    def __getitem__(self, name: str) -> Result:
        return self.results[name]

    def to_html(self) -> str:
        """A page that needs no network."""
        return page(
            self.title, [result.section() for result in self.results.values()], self[self.main].settings
        )

    def to_dict(self) -> dict[str, Any]:
        """The settings, tables and notes, as plain JSON data."""
        parts = {
            name: {"table": json.loads(result.to_frame().to_json(orient="records")), "notes": result.notes()}
            for name, result in self.results.items()
        }
        return {"title": self.title, "settings": self[self.main].settings, "results": parts}

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write report.html, a table for each result, and the results: the main one at the top."""
        if not self[self.main].written_here:
            return
        target, listing = Path(path), Path(path) / _PARTS
        earlier = storage.read_json(listing)["files"] if overwrite and listing.is_file() else []
        with storage.staged(target, overwrite) as folder:
            for name, result in self.results.items():
                result.write(folder if name == self.main else folder / name)
                write_csv(result.to_frame(), folder / f"{name}.csv")
            (folder / "report.html").write_text(self.to_html(), encoding="utf-8")
            files = sorted(
                file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()
            )
            (folder / _PARTS).write_text(json.dumps({"format": storage.FORMAT, "files": files}, indent=2))
        # Parts of the overwritten report would pass for parts of this one.
        for file in list(target.rglob("*")) if earlier else ():
            if file.relative_to(target).as_posix() in set(earlier) - set(files):
                file.unlink()

    def __repr__(self) -> str:
        return "\n\n".join([self.title, *map(repr, self.results.values())])

    def _repr_html_(self) -> str:
        return fragment([result.section() for result in self.results.values()])
