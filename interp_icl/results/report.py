"""Several results that answer one question, and the folder that holds them."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from interp_icl.checks import one_of
from interp_icl.results import folders
from interp_icl.results.base import Result
from interp_icl.results.sentences import counted
from interp_icl.views.pages import Opening, Section, fragment, page
from interp_icl.views.tables import as_records, as_text, visible, write_csv

_MOST_FINDINGS = 6
_FEW_FINDINGS = 3
_WIDTH = 100
_BULLET = textwrap.TextWrapper(_WIDTH, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False)


@dataclass(frozen=True, repr=False)
class Report:
    """Named results in reading order. ``main`` names the one that ``load_result`` finds in the folder.

    Attributes:
        leading: The parts whose findings open the report; by default all.
        pictured: The part whose picture follows those findings; by default the main one.
    """

    title: str
    results: dict[str, Result]
    main: str
    leading: Sequence[str] | None = None
    pictured: str | None = None

    def __post_init__(self) -> None:
        one_of("main part", self.main, self.results)
        for name in (self.pictured or self.main, *(self.leading or ())):
            one_of("part", name, self.results)

    def __getitem__(self, name: str) -> Result:
        return self.results[name]

    @cached_property
    def _all_findings(self) -> list[tuple[str, str]]:
        """Each leading part's name and first finding. If those are few, the main part says more."""
        found = {name: self[name].findings() for name in self.leading or self.results}
        names = [name for name in found if found[name]]
        kinds = Counter(type(self[name]) for name in names)
        room = _MOST_FINDINGS - len(names) if len(names) < _FEW_FINDINGS else 0
        chosen = []
        for name in names:
            title = self[name].title()
            heading = f"{title} " if title.endswith("?") else f"{title}. "
            which = heading if kinds[type(self[name])] > 1 else ""
            count = 1 + room if name == self.main else 1
            chosen += [(name, which + finding) for finding in found[name][:count]]
        return chosen

    @property
    def _findings(self) -> list[tuple[str, str]]:
        return self._all_findings[:_MOST_FINDINGS]

    def findings(self) -> list[str]:
        """What was found, in a few plain sentences with their intervals and controls."""
        return [finding for _, finding in self._findings]

    def _small_print(self, shown: int) -> str:
        """What limits the findings, and how many follow the ``shown`` ones."""
        more = len(self._all_findings) - shown
        left_out = [f"The report has {counted(more, 'more finding')}."] if more else []
        return " ".join([*left_out, *self[self.main].caveats()])

    def overview(self, lines: int = 30) -> str:
        """The title and the findings in at most that many lines, and the pictured part's table if it fits."""
        findings = self.findings()
        for shown in range(len(findings), -1, -1):
            text = textwrap.wrap(visible(self.title), _WIDTH, max_lines=2)
            for finding in findings[:shown]:
                text += ["", *_BULLET.wrap(visible(finding))]
            if small_print := self._small_print(shown):
                text += ["", *textwrap.wrap(small_print, _WIDTH)]
            if len(text) <= lines:
                break
        pictured = self[self.pictured or self.main]
        rows = pictured.shown()
        if 0 < len(rows) <= lines - len(text) - 3:
            text += ["", visible(pictured.title()), as_text(rows)]
        return "\n".join(text[:lines])

    def _opened_sections(self) -> tuple[list[Section], Opening]:
        place = list(self.results).index
        findings = [(place(name), finding) for name, finding in self._findings]
        sections = [result.section() for result in self.results.values()]
        return sections, Opening(
            findings, self._small_print(len(findings)), place(self.pictured or self.main)
        )

    def to_html(self) -> str:
        """A page that needs no network."""
        return page(self.title, *self._opened_sections(), self[self.main].settings)

    def to_dict(self) -> dict[str, Any]:
        """The findings, settings, tables and notes, as plain JSON data."""
        parts = {
            name: {"findings": part.findings(), "table": as_records(part.to_frame()), "notes": part.notes()}
            for name, part in self.results.items()
        }
        settings = self[self.main].settings
        return {"title": self.title, "findings": self.findings(), "settings": settings, "results": parts}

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
        findings = self.findings() if len(self.results) > 1 else []
        opening = "\n".join([self.title, *(f"- {visible(finding)}" for finding in findings)])
        return "\n\n".join([opening, *map(repr, self.results.values())])

    def _repr_html_(self) -> str:
        return fragment(*self._opened_sections())
