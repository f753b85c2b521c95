"""The tests that lead to a tree's leaf, in words and in SQL."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from causal_ppl.frames.bins import Bins, LevelBins
from causal_ppl.frames.features import quoted
from causal_ppl.frames.text import trimmed
from causal_ppl.reporting import sql

Condition = dict[int, np.ndarray]  # the bins of each tested column


def text(bins: Sequence[Bins], condition: Condition) -> str:
    parts = [_joined(_words(bins[c], own), "or") for c, own in condition.items()]
    return " and ".join(filter(None, parts)) or "everyone"


def as_sql(bins: Sequence[Bins], condition: Condition) -> str:
    """True for the leaf's rows, and false or null for others."""
    parts = [_joined(_tests(bins[c], own), "OR") for c, own in condition.items()]
    return " AND ".join(filter(None, parts)) or "1 = 1"


def _joined(cases: list[str], word: str) -> str:
    return f"({f' {word} '.join(cases)})" if len(cases) > 1 else "".join(cases)


def _cut_text(cut: Any) -> str:
    if not isinstance(cut, pd.Timestamp):
        return repr(cut).removesuffix(".0")
    # Databases that hold dates as text order a bare date before any time on that day.
    return str(cut.date()) if cut.tz is None and cut == cut.normalize() else str(cut)


def _listed(bins: LevelBins, inside: np.ndarray) -> tuple[bool, list[tuple], bool]:
    """Whether other labels are in; then the spellings, and any blank, on the other side."""
    is_open = bool(inside[-1])
    listed = [own for own, is_in in zip(bins.spellings, inside, strict=False) if is_in != is_open]
    return is_open, [own for own in listed if own], () in listed


def _words(bins: Bins, inside: np.ndarray) -> list[str]:
    name = quoted(bins.source)
    if isinstance(bins, LevelBins):
        is_open, listed, has_blank = _listed(bins, inside)
        labels = [repr(trimmed(own[0])) for own in listed] + ["missing"] * has_blank
        if len(labels) == 1:
            return [f"{name} is {'not ' * is_open}{labels[0]}"]
        return [f"{name} {'not ' * is_open}in ({', '.join(labels)})"] * bool(labels)
    ends, missing = (
        bins.ends(inside),
        [f"{name} is missing"] * bool(bins.has_missing and inside[-1]),
    )
    if ends is None:
        return missing
    low, high = (None if cut is None else _cut_text(cut) for cut in ends)
    if not (low or high):
        return [f"{name} is known"] * (bins.has_missing and not missing)
    if bins.is_flag:
        return [name if low else f"not {name}", *missing]
    if low and high:
        return [f"{low} <= {name} < {high}", *missing]
    return [f"{name} >= {low}" if low else f"{name} < {high}", *missing]


def _tests(bins: Bins, inside: np.ndarray) -> list[str]:
    column = sql.column(bins.source)
    if isinstance(bins, LevelBins):
        return _level_tests(bins, inside, column)
    ends, missing = bins.ends(inside), [f"{column} IS NULL"] * bool(inside[bins.missing])
    if ends is None:
        return missing
    is_date = bins.kind == "date"
    value = column if is_date else sql.number(column)
    cuts = (sql.literal(_cut_text(cut) if is_date else cut) for cut in ends if cut is not None)
    signs = (sign for sign, cut in zip((">=", "<"), ends, strict=True) if cut is not None)
    tests = [f"{value} {sign} {cut}" for sign, cut in zip(signs, cuts, strict=True)]
    return [" AND ".join(tests) or f"{column} IS NOT NULL", *missing]


def _level_tests(bins: LevelBins, inside: np.ndarray, column: str) -> list[str]:
    is_open, listed, has_blank = _listed(bins, inside)
    values = [value for own in listed for value in own]
    if bins.are_numbers:
        among = ", ".join(dict.fromkeys(sql.literal(float(value)) for value in values))
        tests = [f"{sql.number(column)} {'NOT ' * is_open}IN ({among})"] * bool(values)
        tests += [f"{column} IS NOT NULL"] * (is_open and not values)
        return tests + [f"{column} IS NULL"] * (is_open != has_blank)
    texts = [*(str(value).strip(" ") for value in values), *[""] * has_blank]
    among = ", ".join(map(sql.literal, dict.fromkeys(texts)))
    label = f"COALESCE(TRIM(CAST({column} AS VARCHAR)), '')"
    return [f"{label} {'NOT ' * is_open}IN ({among})"] * bool(texts)
