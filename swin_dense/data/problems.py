"""Collecting what is wrong with a dataset, grouped by kind, with examples and remedies."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from .description import Sample

ERROR, WARNING, NOTE = "error", "warning", "note"
_EXAMPLES = 3


@dataclass(frozen=True)
class Kind:
    """A kind of problem. An error stops training; a note only says what was decided."""

    severity: str
    summary: str
    remedy: str = ""


@dataclass(frozen=True)
class Problem(Kind):
    """All cases of one kind."""

    count: int = 1
    examples: list[str] = field(default_factory=list)

    @property
    def message(self) -> str:
        more = ["..."] if self.count > len(self.examples) > 0 else []
        headline = f"{self.summary}: {self.count:,}." if self.examples else f"{self.summary}."
        headline = headline.replace(":.", ":") if self.summary.endswith(":") else headline
        lines = [headline, *(f"  {line}" for line in self.examples + more), self.remedy]
        return "\n".join(line for line in lines if line)

    def __str__(self) -> str:
        return f"{self.severity}: " + self.message.replace("\n", "\n  ")


@dataclass(slots=True)
class _Case:
    sample: Sample | None
    file: Path | None
    detail: str


@dataclass
class Problems:
    root: Path
    _cases: dict[Kind, list[_Case]] = field(default_factory=dict)

    def add(
        self,
        kind: Kind,
        where: Sample | Path | None = None,
        detail: str = "",
        *,
        file: bool = False,
    ) -> None:
        """Record a case. A sample is named by its image or, with `file`, by its label file."""
        if isinstance(where, Sample):
            case = _Case(where, where.source if file else where.image, detail)
        else:
            case = _Case(None, where, detail)
        self._cases.setdefault(kind, []).append(case)

    def say(self, severity: str, summary: str, remedy: str = "") -> None:
        """Record a problem of the dataset as a whole."""
        self.add(Kind(severity, summary, remedy))

    @property
    def has_errors(self) -> bool:
        return any(kind.severity == ERROR for kind in self._cases)

    def extend(self, other: "Problems") -> None:
        for kind, cases in other._cases.items():
            self._cases.setdefault(kind, []).extend(cases)

    def report(self, needed: Collection[str], *, others: bool) -> list[Problem]:
        """The problems, worst first.

        Those outside the `needed` splits stop nothing: they are left out or, with `others`,
        reported as warnings.
        """
        found = []
        for kind, cases in self._cases.items():
            inside = [case for case in cases if not case.sample or case.sample.split in needed]
            outside = [case for case in cases if case.sample and case.sample.split not in needed]
            if others and kind.severity != ERROR:
                inside, outside = cases, []
            if inside:
                found.append(self._problem(kind, inside))
            if others and outside:
                summary = f"{kind.summary}, in a split that training does not use"
                found.append(self._problem(Kind(WARNING, summary, kind.remedy), outside))
        return sorted(found, key=lambda problem: (ERROR, WARNING, NOTE).index(problem.severity))

    def _shorten(self, text: str) -> str:
        return text.replace(f"{self.root}{os.sep}", "")

    def _problem(self, kind: Kind, cases: list[_Case]) -> Problem:
        examples: dict[object, str] = {}  # one for each image or file
        for case in cases:
            text = ": ".join(str(part) for part in (case.file, case.detail) if part)
            if case.file and case.detail.startswith(str(case.file)):
                text = case.detail
            if text:
                examples.setdefault(case.sample or text, self._shorten(text))
            if len(examples) == _EXAMPLES:
                break
        return Problem(**vars(kind), count=len(cases), examples=[*examples.values()])


def listing(names: Collection[object], limit: int = 8) -> str:
    """The first few of `names`, for a message."""
    shown = ", ".join(str(name) for name in list(names)[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"
