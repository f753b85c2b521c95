"""Writing standard SQL, in which every name and label is quoted."""

import math
from collections.abc import Hashable, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

from causal_ppl.frames.table import as_names


def name(value: Hashable) -> str:
    return _quoted(str(value), '"')


def column(value: Hashable) -> str:
    """With its table, or SQLite would take an unknown name for text."""
    return f"t.{name(value)}"


def number(expression: str) -> str:
    """So that flags, decimals and single precision all compare as they do here."""
    return f"CAST({expression} AS DOUBLE PRECISION)"


def literal(value: Any) -> str:
    if value is None:
        return "NULL"
    if isinstance(value, int):
        return str(int(value))
    if isinstance(value, Real | Decimal) and math.isfinite(value):
        text = repr(float(value))
        # DuckDB reads a plain decimal exactly, and may then round it otherwise.
        return text if len(text) < 16 or "e" in text else f"{text}e0"
    return _quoted(str(value), "'")


def _quoted(text: str, mark: str) -> str:
    if "\0" in text:
        raise ValueError(f"SQL cannot hold the null character in {text[:60]!r}. Remove it.")
    return mark + text.replace(mark, 2 * mark) + mark


def _source(table: Any) -> str:
    if not (parts := as_names(table, "table")):
        raise ValueError("`table` must name a table, or be a tuple such as (schema, table).")
    return ".".join(map(name, parts))


def held(value: str, low: float, high: float) -> str:
    """Between two bounds, either of which may be infinite. SQLite has no `LEAST`."""
    ends = [(sign, literal(end)) for sign, end in (("<", low), (">", high)) if math.isfinite(end)]
    cases = " ".join(f"WHEN {value} {sign} {end} THEN {end}" for sign, end in ends)
    return f"CASE {cases} ELSE {value} END" if cases else value


def effects(table: Any, addends: Sequence[str], keep: Any) -> str:
    total = number("\n    + ".join(addends))
    outer = [*map(column, as_names(keep, "keep")), f"{total} AS effect"]
    listed = ",\n".join(f"  {own}" for own in outer)
    return f"SELECT\n{listed}\nFROM {_source(table)} AS t"


def decisions(table: Any, leaves: Sequence[tuple], keep: Any) -> str:
    """Each leaf is a condition, whether to treat, and any candidate and dose."""
    kept, source = as_names(keep, "keep"), _source(table)
    conditions, treats, candidates, doses = zip(*leaves, strict=True)
    if len({isinstance(label, Real) for label in candidates if label is not None}) > 1:
        candidates = tuple(label if label is None else str(label) for label in candidates)

    def by_leaf(values: Sequence[Any]) -> str:
        cases = " ".join(f"WHEN {k} THEN {literal(value)}" for k, value in enumerate(values, 1))
        return f"CASE leaf {cases} END"

    outer = [
        *(f"k{place} AS {name(own)}" for place, own in enumerate(kept)),
        f"({by_leaf(treats)}) = 1 AS treat",
        f"{by_leaf(candidates)} AS candidate",
        f"{number(by_leaf(doses))} AS dose",
    ]
    lines = [
        "SELECT",
        ",\n".join(f"  {part}" for part in outer),
        "FROM (",
        "  SELECT",
        *(f"    {column(own)} AS k{place}," for place, own in enumerate(kept)),
        "    CASE",
        *(f"      WHEN {condition} THEN {k}" for k, condition in enumerate(conditions, 1)),
        "    END AS leaf",
        f"  FROM {source} AS t",
        ") AS leaves",
    ]
    return "\n".join(lines)
