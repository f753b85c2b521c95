"""Encoding one ordinary row of plain values, without the cost of a DataFrame."""

from collections.abc import Hashable, Mapping, Sequence
from datetime import date, timedelta
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd

from causal_ppl.frames.columns import Kind, level_key
from causal_ppl.frames.covariates import Covariates, LevelEncoder, NumberEncoder
from causal_ppl.frames.groupings import Grouping
from causal_ppl.frames.table import plain


class Unusual(Exception):
    """The row needs the checks, warnings and errors of a whole table."""


def number(value: Any, kind: Kind = "number") -> float:
    """As `columns.read_numbers` reads it."""
    if value is None or value is pd.NA or value is pd.NaT:
        return np.nan
    if kind == "number" and isinstance(value, int | float | np.number | np.bool_):
        return float(value)  # type: ignore[arg-type]
    if kind == "date" and isinstance(value, date):
        return pd.Timestamp(value).timestamp() / 86_400
    if kind == "duration" and isinstance(value, timedelta):
        return value.total_seconds() / 86_400
    raise Unusual


def key(value: Any) -> str:
    """As `columns.merged` reads it."""
    if not pd.api.types.is_scalar(value):
        raise Unusual
    return "" if pd.isna(value) else level_key(plain(value))


class RowEncoder:
    """What `Covariates.encode` gives. Labels go through their own encoders, once for each."""

    def __init__(self, covariates: Covariates, groupings: Sequence[Grouping], used: set[int]):
        self.gaps, self.width = [gap for gap, _ in covariates.gaps], len(covariates.features)
        encoders = (*covariates.encoders, *(encoder for _, encoder in covariates.gaps))
        starts = np.cumsum([0, *(len(encoder.features) for encoder in encoders)])
        pairs = list(zip(encoders, starts, strict=False))
        numbers = [(own, start) for own, start in pairs if isinstance(own, NumberEncoder)]
        self.sources = [(own.source, own.kind) for own, _ in numbers]
        self.sources = self.sources[: len(numbers) - len(self.gaps)]
        self.places = np.array([start for _, start in numbers], dtype=int)
        self.flagged = np.array([len(own.features) > 1 for own, _ in numbers], dtype=bool)
        table = [
            (own.fill, own.low, own.high, own.features[0].center, own.features[0].scale)
            for own, _ in numbers
        ]
        self.fill, self.low, self.high, self.center, self.scale = np.reshape(table, (-1, 5)).T
        self.shares = np.array([own.features[1].center for own, _ in numbers if own.features[1:]])
        self.labels = [
            (own.source, slice(start, start + len(own.features)), cache(partial(_flags, own)))
            for own, start in pairs
            if isinstance(own, LevelEncoder)
        ]
        self.groupings = [
            (k, own) for k, own in enumerate(groupings) if k in used and not own.hidden
        ]
        self.count = len(groupings)

    def encode(self, row: Mapping[Hashable, Any]) -> tuple[np.ndarray, np.ndarray, bool]:
        """The row's covariates, its codes of levels, and whether it lies in the fitted range."""
        values = np.array(
            [number(row[name], kind) for name, kind in self.sources]
            + [
                number(row[g.left], g.kinds[0]) - g.slope * number(row[g.right], g.kinds[1])
                for g in self.gaps
            ]
        )
        missing, x = np.isnan(values), np.empty((1, self.width), dtype=np.float32)
        if (missing > self.flagged).any() or np.isinf(values).any():
            raise Unusual
        filled = np.where(missing, self.fill, values)
        clipped = filled.clip(self.low, self.high)
        x[0, self.places] = (clipped - self.center) / self.scale
        x[0, self.places[self.flagged] + 1] = missing[self.flagged] - self.shares
        for name, span, flags in self.labels:
            x[:, span] = flags(key(row[name]))
        levels = np.zeros((1, self.count), dtype=np.int32)
        for place, own in self.groupings:
            value = row[own.source]
            kind: Kind = "number" if own.part == "number" else "date"
            levels[0, place] = own.code_of(
                key(value) if own.part == "label" else number(value, kind)
            )
        return x, levels, bool((clipped == filled).all())


def _flags(encoder: LevelEncoder, label: str) -> np.ndarray:
    is_known = label in encoder.common or label in encoder.rare
    if not is_known:
        raise Unusual
    out = np.empty((1, len(encoder.features)), dtype=np.float32)
    encoder.encode(pd.Series([label]), out)
    return out
