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
    """A code for each row of the log, and the labels. A continuous column is cut into fifths."""
    if isinstance(by, pd.Series):
        column = aligned(by, rows.index)[rows.keep]
    elif isinstance(by, Hashable):
        if by in (*roles.outcomes, roles.treatment, roles.dose, roles.candidate):
            raise ValueError(f"by={by!r} is not known before treatment. Group by a column that is.")
        column = rows.column(by)[rows.keep]
    else:
        raise TypeError(f"`by` takes one column name or a Series, not {type(by).__name__}.")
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
    codes, labels = np.full(len(values), -1), list[str]()
    for _, part in shown.dropna().groupby(stretch[~np.isnan(values)]):
        if part.nunique() == 1:
            codes[part.index] = len(labels)
            labels.append(columns.level_key(part.iloc[0]))
            continue
        pieces = max(1, round(QUANTILE_GROUPS * len(part) / counts.sum()))
        cut = pd.qcut(part, pieces, duplicates="drop").cat
        codes[part.index] = len(labels) + cut.codes.astype(int)
        labels += map(str, cut.categories)
    return pd.Series(pd.Categorical.from_codes(codes, labels), name=column.name)


def aligned[T: (pd.Series, pd.DataFrame)](given: T, index: pd.Index) -> T:
    if given.index.equals(index):
        return given
    if given.index.has_duplicates or not index.isin(given.index).all():
        what = f"Series {given.name!r}" if isinstance(given, pd.Series) else "frame"
        raise ValueError(
            f"The {what} does not cover the data's index once each. Build it from the same frame."
        )
    return given.reindex(index)
