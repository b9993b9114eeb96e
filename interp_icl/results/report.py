"""Several results that answer one question, and the folder that holds them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from interp_icl.checks import one_of
from interp_icl.results import folders
from interp_icl.results.base import Result
from interp_icl.views.pages import fragment, page
from interp_icl.views.tables import as_records, write_csv


@dataclass(frozen=True, repr=False)
class Report:
    """Named results in reading order. ``main`` names the one that ``load_result`` finds in the folder."""

    title: str
    results: dict[str, Result]
    main: str

    def __post_init__(self) -> None:
        one_of("main part", self.main, self.results)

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
            name: {"table": as_records(result.to_frame()), "notes": result.notes()}
            for name, result in self.results.items()
        }
        return {"title": self.title, "settings": self[self.main].settings, "results": parts}

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write report.html, a table for each result, and the results: the main one at the top."""
        if not self[self.main].written_here:
            return
        files = folders.report_files(self.main, self.results)
        with folders.staged(Path(path).expanduser(), files, overwrite) as folder:
            for name, result in self.results.items():
                result.write(folder if name == self.main else folder / name)
                write_csv(result.to_frame(), folder / f"{name}.csv")
            (folder / folders.PAGE).write_text(self.to_html(), encoding="utf-8")

    def __repr__(self) -> str:
        return "\n\n".join([self.title, *map(repr, self.results.values())])

    def _repr_html_(self) -> str:
        return fragment([result.section() for result in self.results.values()])
