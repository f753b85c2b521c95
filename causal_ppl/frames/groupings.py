"""Sets of rows that share a level: of a category, a code, a part of a date, or a cluster."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow
import torch
from torch import Tensor

from causal_ppl.frames import columns, limits
from causal_ppl.frames.anonymity import MIN_GROUP
from causal_ppl.frames.features import quoted

CALENDAR = ("weekday", "hour", "month")
EPOCH, DAY = pd.Timestamp(0, unit="s"), pd.Timedelta(1, "D").as_unit("s")
FEWEST_CODES = 5  # rules can tell fewer values of a number apart
MOST_DISTINCT = 0.7  # of the rows; a number with more values than this hardly repeats


@dataclass(frozen=True)
class Grouping:
    """Codes rows from 1 by their level, the common levels first. 0 is unknown or missing.

    `part` is "label", "number", "cluster", "day" or one of `CALENDAR`.
    """

    source: Hashable
    part: str
    zone: str | None  # the time zone of a date column, as it was at fit
    common: tuple[Any, ...]
    size: int  # how many codes the fit had
    hidden: bool  # from decisions and per-row effects, whose rows need not have the column
    # Rare levels are not saved, since they may identify a subject.
    rare: tuple[Any, ...] = field(default=(), repr=False)

    @classmethod
    def learn(cls, column: pd.Series, part: str, hidden: bool) -> Grouping:
        zone = zone_of(column) if part in (*CALENDAR, "day") else None
        codes, keys = _keys(column, part, zone)
        counts = np.bincount(codes[codes >= 0], minlength=len(keys))
        is_common = (counts >= MIN_GROUP) & (part != "cluster")
        common, rare = (tuple(sorted(keys[side].tolist())) for side in (is_common, ~is_common))
        return cls(column.name, part, zone, common, len(keys) + 1, hidden, rare)

    @property
    def name(self) -> str:
        is_derived = self.part in (*CALENDAR, "day")
        return f"{self.part}({quoted(self.source)})" if is_derived else quoted(self.source)

    @property
    def is_declared(self) -> bool:
        """Whether its values are known to be labels, where a number or a day only may be."""
        return self.part in ("label", *CALENDAR)

    @cached_property
    def _levels(self) -> pd.Index:
        return pd.Index([*self.common, *self.rare])

    def encode(self, column: pd.Series) -> np.ndarray:
        """New levels get codes from `size` on: no program knows them, but weights balance them."""
        codes, keys = _keys(column, self.part, self.zone)
        found = self._levels.get_indexer(keys) + 1
        found[found == 0] = self.size + keys[found == 0].argsort().argsort()
        return np.append(found, 0)[codes]

    @cached_property
    def _public_codes(self) -> dict[Any, int]:
        return {key: code for code, key in enumerate(self.common, 1)}

    def code_of(self, value: Any) -> int:
        """The `public` code of one label's key, of one number, or of one date in days."""
        if self.part in (*CALENDAR, "day") and not np.isnan(value):
            moment = pd.Timestamp(round(value * 86_400), unit="s", tz="UTC").tz_convert(self.zone)
            value = _calendar(moment, self.part)
        return self._public_codes.get(value, 0)


def _calendar(moments: Any, part: str) -> Any:
    """Of one moment, or of an index of them."""
    if part == "day":
        return (moments.tz_localize(None) - EPOCH) // DAY
    return getattr(moments, "day_of_week" if part == "weekday" else part)


def learn_groupings(
    frame: pd.DataFrame, names: Sequence[Hashable], read: Sequence[Hashable], cluster: Hashable
) -> tuple[Grouping, ...]:
    """Every way in which these covariates may group rows. Decisions may `read` only some."""
    found = [
        Grouping.learn(frame[name], part, hidden=name not in read)
        for name in names
        for part in _parts(frame[name])
    ]
    if cluster is not None:
        found.append(Grouping.learn(frame[cluster], "cluster", hidden=True))
    return tuple(grouping for grouping in found if grouping.size > 2)


def read_levels(frame: pd.DataFrame, groupings: Sequence[Grouping], logged: bool) -> Tensor:
    """Each row's codes. Rows that are not `logged` get those that a saved model would give."""
    codes = np.zeros((len(frame), len(groupings)), dtype=np.int32)
    for place, grouping in enumerate(groupings):
        if logged or not grouping.hidden:
            codes[:, place] = grouping.encode(frame[grouping.source])
    levels = torch.from_numpy(codes)
    return levels if logged else public(levels, groupings)


def public(levels: Tensor, groupings: Sequence[Grouping]) -> Tensor:
    """The codes with rare levels and hidden groupings made unknown."""
    last = levels.new_tensor([0 if g.hidden else len(g.common) for g in groupings])
    return levels * (levels <= last)


def _parts(column: pd.Series) -> Iterator[str]:
    kind = columns.kind_of(column)
    if kind == "label":
        yield "label"
    elif kind == "date":
        yield from CALENDAR
        if _repeats(np.floor(columns.read_numbers(column, kind))):
            yield "day"
    elif kind == "number":
        values = columns.read_numbers(column)
        is_whole = all((np.nan_to_num(part) % 1 == 0).all() for part in (values[:100], values))
        if is_whole and _repeats(values):
            yield "number"


def _repeats(values: np.ndarray) -> bool:
    most = min(MOST_DISTINCT * len(values), limits.MAX_LEVELS)
    return FEWEST_CODES <= len(pd.unique(values)) <= most


def zone_of(column: pd.Series) -> str | None:
    first = column.iloc[int(column.notna().to_numpy(bool).argmax())]
    zone = getattr(first, "tzinfo", None)
    return None if zone is None else pyarrow.lib.tzinfo_to_string(zone)


def _keys(column: pd.Series, part: str, zone: str | None) -> tuple[np.ndarray, np.ndarray]:
    """A code per row, and the key of each code. A missing label is a level, and others are -1."""
    if part in ("label", "cluster"):
        codes, labels = columns.merged(*columns.distinct(column))
        keys = [*labels, ""] if (codes < 0).any() else [*labels]
        return codes % len(keys) if keys else codes, np.array(keys, dtype=object)
    if part == "number":
        return pd.factorize(columns.read_numbers(column))
    # Rounded to seconds, or midnight could fall a rounding error short of its day.
    codes, seconds = pd.factorize(np.round(columns.read_numbers(column, "date") * 86_400))
    moments = pd.DatetimeIndex(seconds.astype("datetime64[s]"), tz="UTC").tz_convert(zone)
    merged, keys = pd.factorize(_calendar(moments, part).to_numpy(np.int64))
    return np.append(merged, -1)[codes], keys
