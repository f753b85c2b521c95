"""Groups of rows for subgroup estimates."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from causal_ppl.frames import columns, limits, text
from causal_ppl.frames.schema import Roles
from causal_ppl.frames.table import require_columns

QUANTILE_GROUPS = 5
NUMERIC_LEVELS = 20


def read_groups(
    frame: pd.DataFrame, keep: np.ndarray, by: Any, roles: Roles
) -> tuple[np.ndarray, pd.Index]:
    """A code for each kept row, and the groups' labels. A continuous column is cut into fifths."""
    if isinstance(by, pd.Series):
        column = _aligned(by, frame.index)[keep]
    elif isinstance(by, Hashable):
        if by in (*roles.outcomes, roles.treatment, roles.dose, roles.candidate):
            raise ValueError(f"by={by!r} is not known before treatment. Group by a column that is.")
        require_columns(frame, [by])
        column = frame[by][keep]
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
    return codes, pd.Index(list(labels), name="group" if column.name is None else column.name)


def _fifths(column: pd.Series, kind: columns.Kind) -> pd.Series:
    values = pd.Series(columns.read_numbers(column, kind), name=column.name)
    if kind == "date":
        values = pd.to_datetime((values * 86_400).round(), unit="s")
    return pd.qcut(values, QUANTILE_GROUPS, duplicates="drop").cat.rename_categories(str)


def _aligned(series: pd.Series, index: pd.Index) -> pd.Series:
    if series.index.equals(index):
        return series
    if series.index.has_duplicates or not index.isin(series.index).all():
        raise ValueError(
            f"The Series {series.name!r} does not cover the data's index once each. Build it from "
            "the same frame."
        )
    return series.reindex(index)
