"""The ensemble's effect as a short formula on the raw columns: in words, numbers and SQL."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from causal_ppl.frames.features import quoted
from causal_ppl.frames.shapes import Shape, Slope, Step
from causal_ppl.frames.table import as_frame, require_columns
from causal_ppl.inference.ensemble.projection import Summary
from causal_ppl.inference.estimation.estimates import Estimates
from causal_ppl.models.expressions import bracketed, number, with_powers
from causal_ppl.reporting import conditions, sql
from causal_ppl.reporting.findings import figure, percent
from causal_ppl.reporting.formulas import Text

WIDTH = 100
WEIGHT_WIDTH = len("  - 1.23e-05 * ")


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """What `NESTER.explain` returns: a short formula for the effect, in the outcome's units."""

    title: str
    _summary: Summary
    _prob: float

    @property
    def table(self) -> pd.DataFrame:
        """A row for each part: the constant, then the others by how much they explain.

        `estimate` multiplies the part. `stability` is the ensemble's weight on programs in which
        it has the same sign, and at least half the size.
        """
        own = self._summary
        names = [_fitted(part_text(part)) or "constant" for part in own.parts]
        index, extra = pd.Index(names, name="part"), {"stability": own.stability}
        return Estimates(index, own.estimate, own.sd, extra=extra).table(self._prob)

    @property
    def fidelity(self) -> float:
        """The share of the variance of `effect` between subjects that the formula reproduces."""
        return self._summary.fidelity

    def predict(self, data: Any) -> pd.Series:
        """The formula's value on the index of `data`. Only the columns that it names are read."""
        names = [*dict.fromkeys(shape.source for part in self._summary.parts for shape in part)]
        frame = as_frame(data, names)
        require_columns(frame, names)
        values = design(self._summary.parts, frame) @ self._summary.estimate
        return pd.Series(values, frame.index, name="effect")

    def to_sql(self, table: str | Sequence[str], *, keep: Sequence[Hashable] = ()) -> str:
        """One `SELECT` that gives `effect` for each row of a table.

        Args:
            table: Its name, or a tuple such as `(schema, table)`.
            keep: Columns to pass through, such as an id.
        """
        pairs = zip(self._summary.estimate.tolist(), self._summary.parts, strict=True)
        addends = [" * ".join([sql.number(sql.literal(w)), *map(_sql, part)]) for w, part in pairs]
        return sql.effects(table, addends, keep)

    @property
    def verdict(self) -> str:
        own = self._summary
        if len(own.parts) > 1:
            return (
                f"The formula gives {percent(own.fidelity)} of the variance of the effect between "
                f"subjects, whose sd is {figure(own.spread)}."
            )
        if own.fidelity:
            return "The ensemble predicts the same effect for every subject."
        return (
            f"Predicted effects vary with sd {figure(own.spread)}, but no short part of that is "
            "significantly different from zero."
        )

    @property
    def notes(self) -> list[str]:
        shapes = (shape for part in self._summary.parts for shape in part)
        return [*dict.fromkeys(own.note for own in shapes if isinstance(own, Slope) and own.note)]

    def __repr__(self) -> str:
        rows = [(f"{self.title} =", f"{100 * self._prob:g}% interval", "stability")]
        for part, row in zip(self._summary.parts, self.table.itertuples(), strict=True):
            text = _fitted(part_text(part, row.estimate))
            signed = f"  - {text[1:]}" if text[0] == "-" else f"  + {text}"
            interval = f"{number(row.lower)} to {number(row.upper)}"
            rows.append((signed if part else f"    {text}", interval, f"{row.stability:.2f}"))
        left, middle = (max(len(row[k]) for row in rows) for k in (0, 1))
        lines = [f"{text:{left}}   {own:>{middle}}   {last:>9}" for text, own, last in rows]
        return "\n".join([*lines, self.verdict, *self.notes])

    def _repr_html_(self) -> str:
        return Text(self)._repr_html_()


def design(parts: Sequence[Sequence[Shape]], frame: pd.DataFrame) -> np.ndarray:
    ones = np.ones(len(frame))
    return np.stack([np.prod([ones, *(own.values(frame) for own in part)], 0) for part in parts], 1)


def part_text(part: Sequence[Shape], weight: float | None = None) -> str:
    """`if age >= 55 and smoker: 2.1 * max(bmi - 30, 0)`; without a weight, the shape alone."""
    steps = [shape for shape in part if isinstance(shape, Step)]
    tests = f"if {conditions.text(*_condition(steps))}" * bool(steps)
    factors = with_powers(_slope_text(shape) for shape in part if isinstance(shape, Slope))
    body = " * ".join(factors if weight is None else [number(weight), *factors])
    return ": ".join(filter(None, [tests, body]))


def is_readable(part: Sequence[Shape]) -> bool:
    return len(part) == 1 or len(part_text(part)) + WEIGHT_WIDTH <= WIDTH


def _fitted(text: str) -> str:
    """A long name, or a long list of labels, loses its middle. The SQL has all of it."""
    half = (WIDTH - len("  + …")) // 2
    return text if len(text) <= 2 * half + 1 else f"{text[:half]}…{text[-half:]}"


def _condition(steps: Sequence[Step]) -> tuple[list, conditions.Condition]:
    return [step.bins for step in steps], {k: np.array(own.inside) for k, own in enumerate(steps)}


def _slope_text(slope: Slope) -> str:
    name, size = quoted(slope.source), f"{abs(slope.origin):.15g}"
    if slope.side < 0:
        return f"max({slope.origin:.15g} - {name}, 0)"
    offset = f"{name} {'-' if slope.origin > 0 else '+'} {size}" if slope.origin else name
    return f"max({offset}, 0)" if slope.side else bracketed(offset)


def _sql(shape: Shape) -> str:
    if isinstance(shape, Step):
        return f"CASE WHEN {conditions.as_sql(*_condition([shape]))} THEN 1 ELSE 0 END"
    filled = f"COALESCE({sql.number(sql.column(shape.source))}, {sql.literal(shape.fill)})"
    ends = [sql.held(filled, *shape.bounds), f"({sql.literal(shape.origin)})"]
    return f"({' - '.join(ends[:: shape.side or 1])})"
