"""HTML: the report's page, and a fitted estimator's card in a notebook."""

import base64
import io
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from causal_ppl.reporting.findings import figure, label

if TYPE_CHECKING:
    from jinja2 import Environment
    from matplotlib.axes import Axes

MOST_TABLE_ROWS = 25


@cache
def _templates() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("causal_ppl.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["table"] = _table
    return environment


def _table(table: pd.DataFrame) -> str:
    shown = table.iloc[:MOST_TABLE_ROWS].rename(index=label)
    note = f"<p>The first {len(shown)} of {len(table):,} rows.</p>" * (len(shown) < len(table))
    return shown.to_html(float_format=figure, na_rep="–", border=0, escape=True) + note


@dataclass(frozen=True)
class Picture:
    """A chart as a data address, so that the page needs no other file."""

    source: str
    title: str

    @classmethod
    def of(
        cls, chart: Callable[..., "Axes"], *tables: Any, size: tuple[float, float] = (4.8, 3.3)
    ) -> Picture:
        from matplotlib.figure import Figure

        sheet, file = Figure(size, layout="constrained"), io.BytesIO()
        ax = chart(sheet.subplots(), *tables)
        sheet.savefig(file, format="svg", metadata={"Date": None})
        encoded = base64.b64encode(file.getvalue()).decode()
        return cls(f"data:image/svg+xml;base64,{encoded}", ax.get_title("left"))


@dataclass(frozen=True)
class Section:
    """A piece of evidence. `details` are tables that stay folded until they are opened."""

    title: str
    text: str
    pictures: Sequence[Picture] = ()
    table: pd.DataFrame | None = None
    details: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    code: str = ""


@dataclass(frozen=True, repr=False)
class Report:
    """One self-contained page. It displays in a notebook, and prints as its opening sentences.

    Attributes:
        findings: What was found.
        threats: What the checks hold against that.
        assurances: What was checked and gave no cause for doubt, and what cannot be checked.
        assumptions: What censoring, missing outcomes or an instrument add to that.
    """

    title: str
    findings: Sequence[str]
    threats: Sequence[str]
    assurances: Sequence[str]
    sections: Sequence[Section]
    choices: Mapping[str, object]
    assumptions: Sequence[str] = ()

    @property
    def html(self) -> str:
        """The whole page."""
        return _templates().get_template("page.html").render(report=self)

    def save(self, path: str | os.PathLike) -> None:
        Path(path).expanduser().write_text(self.html, encoding="utf-8")

    def _repr_html_(self) -> str:
        return _templates().get_template("report.html").render(report=self)

    def __repr__(self) -> str:
        threats = [f"Caution: {threat}" for threat in self.threats]
        assumed = [f"Assumed: {assumption}" for assumption in self.assumptions]
        return "\n".join([self.title, *self.findings, *threats, *self.assurances, *assumed])


def card(
    title: str,
    choices: Mapping[str, object],
    notes: Sequence[str],
    code: str,
    folded: Mapping[str, str] | None = None,
) -> str:
    template = _templates().get_template("card.html")
    parts = {"choices": choices, "notes": notes, "code": code, "folded": folded or {}}
    return template.render(title=title, **parts)
