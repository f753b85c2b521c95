"""Raw columns cut into the bins that a decision tree's tests can tell apart."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from causal_ppl.frames import columns
from causal_ppl.frames.anonymity import MIN_GROUP
from causal_ppl.frames.groupings import zone_of

MOST_BINS = 256
EVEN = np.linspace(0, 1, MOST_BINS)


@dataclass(frozen=True)
class NumberBins:
    """Bin k lies below cut k. The last bin is for missing values, if the rows had any."""

    source: Hashable
    cuts: tuple[Any, ...]  # round numbers, or timestamps
    kind: columns.Kind
    missing: int  # the bin that a missing value goes to
    is_flag: bool

    @classmethod
    def learn(cls, column: pd.Series, kind: columns.Kind, shares: np.ndarray = EVEN) -> NumberBins:
        values = columns.read_numbers(column, kind)
        seen = np.sort(values[~np.isnan(values)])
        levels = np.unique(seen)
        if len(levels) > len(shares):
            levels = np.unique(seen[(shares * (len(seen) - 1)).astype(int)])
        if kind == "date":
            zone = zone_of(column)
            found = (_roundest_moment(*pair, zone) for pair in pairwise(levels))
            cuts = tuple(cut for cut in found if cut is not None)
        else:
            cuts = tuple(_roundest(*pair) for pair in pairwise(levels.tolist()))
        is_flag = kind == "number" and levels.tolist() == [0, 1]
        bins = cls(column.name, cuts, kind, len(cuts) + 1, is_flag)
        if len(seen) < len(values):
            return bins
        return replace(bins, missing=int(np.median(bins.codes(column))))

    @property
    def has_missing(self) -> bool:
        return self.missing > len(self.cuts)

    @property
    def size(self) -> int:
        return len(self.cuts) + 1 + self.has_missing

    def codes(self, column: pd.Series) -> np.ndarray:
        values = columns.read_numbers(column, self.kind)
        cuts = [cut.timestamp() / 86_400 for cut in self.cuts] if self.kind == "date" else self.cuts
        return np.where(np.isnan(values), self.missing, np.searchsorted(cuts, values, "right"))

    def coarsened(self, inside: np.ndarray) -> tuple[NumberBins, np.ndarray]:
        """With only the cuts that bound these bins, and which of the new bins they are."""
        kept = np.flatnonzero(np.diff(inside[: len(self.cuts) + 1]))
        missing = len(kept) + 1 if self.has_missing else int(kept.searchsorted(self.missing))
        bins = replace(self, cuts=tuple(self.cuts[place] for place in kept), missing=missing)
        return bins, inside[[0, *kept + 1, *[-1] * self.has_missing]]

    def ends(self, inside: np.ndarray) -> tuple[Any, Any] | None:
        """The cuts around a run of bins, with None for an open end; or None if it has no number."""
        run = np.flatnonzero(inside[: len(self.cuts) + 1])
        cuts = [None, *self.cuts, None]
        return (cuts[run[0]], cuts[run[-1] + 1]) if len(run) else None


@dataclass(frozen=True)
class LevelBins:
    """A bin for each common label, then one for all others. A missing label has the key ""."""

    source: Hashable
    keys: tuple[str, ...]
    spellings: tuple[tuple[Any, ...], ...]  # of each key, in the rows that were seen

    @classmethod
    def learn(cls, column: pd.Series) -> LevelBins:
        codes, values = columns.distinct(column)
        spellings, sizes = defaultdict[str, list](list), Counter[str]()
        for value, size in zip([None, *values], np.bincount(codes + 1).tolist(), strict=False):
            key = "" if value is None else columns.level_key(value)
            is_plain = isinstance(value, str | Real | Decimal)
            spellings[key] += [value if is_plain else str(value)] * bool(key)
            sizes[key] += size
        common = sorted(
            (key for key in sizes if sizes[key] >= MIN_GROUP), key=lambda k: (-sizes[k], k)
        )
        keys = sorted(common[:MOST_BINS])
        return cls(column.name, tuple(keys), tuple(tuple(spellings[key]) for key in keys))

    @property
    def size(self) -> int:
        return len(self.keys) + 1

    @property
    def are_numbers(self) -> bool:
        return all(isinstance(value, Real | Decimal) for own in self.spellings for value in own)

    def codes(self, column: pd.Series) -> np.ndarray:
        codes, labels = columns.merged(*columns.distinct(column))
        place = {key: code for code, key in enumerate(self.keys)}
        return np.array([place.get(key, len(place)) for key in (*labels, "")])[codes]

    def coarsened(self, inside: np.ndarray) -> tuple[LevelBins, np.ndarray]:
        """With only the labels that differ from all others, and which of the new bins are in."""
        kept = np.flatnonzero(inside != inside[-1])
        keys, spellings = tuple(self.keys[k] for k in kept), tuple(self.spellings[k] for k in kept)
        return LevelBins(self.source, keys, spellings), inside[[*kept, -1]]


type Bins = NumberBins | LevelBins


def learn_bins(frame: pd.DataFrame) -> list[Bins]:
    """Durations are left out, since databases share no way to write one."""
    kinds = {name: columns.kind_of(column) for name, column in frame.items()}
    found = (
        LevelBins.learn(frame[name]) if kind == "label" else NumberBins.learn(frame[name], kind)
        for name, kind in kinds.items()
        if kind != "duration"
    )
    return [bins for bins in found if bins.size > 1]


def _roundest(low: float, high: float) -> float:
    """The number above `low`, and at most `high`, with the fewest digits."""
    top = math.ceil(math.log10(max(abs(low), abs(high))))
    for power in range(top, top - 16, -1):
        cut = float(f"{math.floor(Decimal(repr(high)).scaleb(-power))}e{power}")
        if low < cut <= high:
            return cut
    return high


def _roundest_moment(low: float, high: float, zone: str | None) -> pd.Timestamp | None:
    """The same for days since 1970, by the column's own clocks and to a second at the finest."""
    last = pd.Timestamp(math.floor(high * 86_400 + 1e-4), unit="s", tz="UTC").tz_convert(zone)
    for unit in ("D", "h", "min", "s"):
        cut = last.floor(unit, ambiguous="NaT", nonexistent="NaT")
        if cut is not pd.NaT and low < cut.timestamp() / 86_400 <= high:
            return cut
    return None
