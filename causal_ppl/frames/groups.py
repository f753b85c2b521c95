"""Groups of rows for subgroup estimates."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from causal_ppl.frames import columns, limits, text
from causal_ppl.frames.rows import Rows
from causal_ppl.frames.schema import Roles

QUANTILE_GROUPS = 5
NUMERIC_LEVELS = 20


def read_groups(rows: Rows, by: Any, roles: Roles) -> tuple[np.ndarray, pd.Index]:
    """A code for each row of the log, and the labels: of a column, or of a list's combinations."""
    if not isinstance(by, list):
        return _read_column(rows, by, roles)
    if not by or len(by) > limits.MAX_GROUP_COLUMNS:
        raise ValueError(
            f"`by` lists from 1 to {limits.MAX_GROUP_COLUMNS} columns, not {len(by):,}. To give "
            "each row's group, pass a Series."
        )
    codes, labels = zip(*(_read_column(rows, own, roles) for own in by), strict=True)
    if len(by) == 1:
        return codes[0], labels[0]
    cells, grouped = np.unique(np.stack(codes), axis=1, return_inverse=True)
    limits.refuse_above(cells.shape[1], limits.MAX_GROUPS, "groups", "Use fewer columns in `by`.")
    return grouped, pd.MultiIndex.from_arrays([*map(pd.Index.take, labels, cells, strict=True)])


def crossed(outer: pd.Index, inner: pd.Index) -> pd.MultiIndex:
    """Each of `inner` under each of `outer`, with the levels of both."""
    places = np.divmod(np.arange(len(outer) * len(inner)), len(inner))
    sides = [index.take(own) for index, own in zip((outer, inner), places, strict=True)]
    # pandas would take a level that is named 0 for the first.
    plain = [side.set_names([None] * side.nlevels) for side in sides]
    parts = [own.get_level_values(k).factorize() for own in plain for k in range(own.nlevels)]
    codes, levels = zip(*parts, strict=True)
    return pd.MultiIndex(levels, codes, names=[*outer.names, *inner.names])


def _read_column(rows: Rows, by: Any, roles: Roles) -> tuple[np.ndarray, pd.Index]:
    """A continuous column is cut into fifths."""
    if isinstance(by, pd.Series):
        column = aligned(by, rows.index)[rows.keep]
    elif isinstance(by, Hashable):
        if by in (*roles.outcomes, *roles.events, roles.treatment, roles.dose, roles.candidate):
            raise ValueError(f"by={by!r} is not known before treatment. Group by a column that is.")
        column = rows.column(by)[rows.keep]
    else:
        raise TypeError(f"`by` takes column names or Series, not {type(by).__name__}.")
    kind = columns.kind_of(column)
    if kind != "label" and column.nunique() > NUMERIC_LEVELS:
        column = _fifths(column, kind)
    elif kind == "label" and not columns.is_categorical(column):
        codes, labels = columns.read_labels(column)
        if len(labels) > NUMERIC_LEVELS:
            text.refuse_disguised_text(column.name, labels)
        spelled = [*map(text.trimmed, labels), None]
        column = pd.Series(spelled, name=column.name, dtype=object).iloc[codes]
    codes, labels = pd.factorize(column, sort=True, use_na_sentinel=False)
    limits.refuse_above(
        len(labels), limits.MAX_GROUPS, f"groups of {column.name!r}", "Merge groups."
    )
    place, grouped = rows.place[rows.keep], np.empty(len(rows.log), dtype=np.int64)
    grouped[place] = codes
    if (grouped[place] != codes).any():
        raise ValueError(
            f"{column.name!r} differs between rows that are otherwise exact copies, and those "
            "count once. Drop the copies, or make it a covariate."
        )
    return grouped, pd.Index(list(labels), name="group" if column.name is None else column.name)


def _fifths(column: pd.Series, kind: columns.Kind) -> pd.Series:
    """A value that fills a fifth by itself is a group, and the stretches around it are cut."""
    values = columns.read_numbers(column, kind)
    shown = pd.Series(values)
    if kind == "date":
        shown = pd.Series((values * 86_400).round().astype("datetime64[s]"))
    levels, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    masses = levels[counts * QUANTILE_GROUPS >= counts.sum()]
    stretch = masses.searchsorted(values) + masses.searchsorted(values, "right")
    codes, ends = np.full(len(values), -1), list[tuple]()
    for _, part in shown.dropna().groupby(stretch[~np.isnan(values)]):
        pieces = max(1, round(QUANTILE_GROUPS * len(part) / counts.sum()))
        cut = pd.qcut(part, pieces, labels=False, duplicates="drop").fillna(0)
        for _, own in part.groupby(cut):
            codes[own.index] = len(ends)
            ends.append((own.min(), own.max()))
    return pd.Series(pd.Categorical.from_codes(codes, _ranges(ends)), name=column.name)


def _ranges(ends: list[tuple]) -> list[str]:
    """`20,400 to 31,000`, with the fewest digits that keep the groups apart."""

    def written(value: Any, digits: int) -> str:
        if isinstance(value, pd.Timestamp):
            return str(value.date() if digits <= 3 else value)
        whole = float(value).is_integer() and abs(value) < 10_000  # such as ages and years
        is_large = bool(max(abs(ends[0][0]), abs(ends[-1][1])) >= 10_000)
        rounded = float(value if whole else f"{value:.{digits}g}")
        return f"{rounded + 0.0:{',' * is_large}.15g}"

    for digits in range(3, 18):
        pairs = [[written(end, digits) for end in pair] for pair in ends]
        if all((low == high) == (a == b) for (low, high), (a, b) in zip(ends, pairs, strict=True)):
            labels = [" to ".join(dict.fromkeys(pair)) for pair in pairs]
            if len(set(labels)) == len(labels):
                return labels
    return [f"{low!r} to {high!r}" for low, high in ends]


def aligned[T: (pd.Series, pd.DataFrame)](given: T, index: pd.Index) -> T:
    if given.index.equals(index):
        return given
    if given.index.has_duplicates or not index.isin(given.index).all():
        what = f"Series {given.name!r}" if isinstance(given, pd.Series) else "frame"
        raise ValueError(
            f"The {what} does not cover the data's index once each. Build it from the same frame."
        )
    return given.reindex(index)
