"""Reading stock, quotas by group, and who may be given what."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from causal_ppl.frames import columns, limits
from causal_ppl.frames.actions import Actions, positions
from causal_ppl.frames.groups import aligned
from causal_ppl.frames.log import Log
from causal_ppl.frames.schema import Roles
from causal_ppl.frames.table import Table, as_frame, as_table, listing, plain, require_columns


@dataclass(frozen=True)
class Quota:
    """The most, or the fewest, rows to treat for some labels of the candidates or of a column."""

    setting: str = "capacity"
    source: Hashable = None
    labels: tuple[Any, ...] = ()
    rows: tuple[float, ...] = ()

    @classmethod
    def read(cls, setting: str, source: Hashable, given: Any) -> Quota:
        if not isinstance(given, Mapping | pd.Series):
            example = "{'a': 100}" if setting == "capacity" else f"{{{source!r}: {{'a': 100}}}}"
            raise TypeError(f"`{setting}` maps labels to numbers of rows, such as {example}.")
        pairs = sorted(given.items(), key=lambda pair: columns.level_key(pair[0]))
        for label, rows in pairs:
            if not isinstance(rows, Real) or not 0 <= float(rows) < math.inf or rows % 1:
                raise ValueError(
                    f"`{setting}` of {label!r} must be a whole number of rows, not {rows!r}."
                )
        quota = cls(
            setting, source, tuple(plain(p[0]) for p in pairs), tuple(float(p[1]) for p in pairs)
        )
        if len(set(map(columns.level_key, quota.labels))) < len(pairs):
            raise ValueError(f"`{setting}` names a label twice, among {listing(quota.labels)}.")
        return quota

    @property
    def sign(self) -> int:
        return -1 if self.setting == "at_least" else 1

    def scaled(self, factor: Any) -> Quota:
        return replace(self, rows=tuple((np.array(self.rows) * factor).round().tolist()))

    def require_rows(self, sizes: np.ndarray) -> None:
        """A limit on a group that has no rows is most likely a slip of spelling."""
        if absent := [label for label, size in zip(self.labels, sizes, strict=True) if not size]:
            raise ValueError(
                f"`{self.setting}` names {listing(absent)}, which no row has in column "
                f"{self.source!r}. Check the spelling, or leave it out."
            )

    def sizes(self, places: Tensor) -> np.ndarray:
        return np.bincount(places.cpu().numpy() + 1, minlength=len(self.labels) + 1)[1:]

    def places(self, labels: Sequence[Any]) -> np.ndarray:
        """Where each of these stands among its own labels, or -1."""
        own = {columns.level_key(label): place for place, label in enumerate(self.labels)}
        return np.array([own.get(columns.level_key(label), -1) for label in labels], dtype=np.int64)


def read_stock(capacity: Any, known: Actions, offered: Actions) -> tuple[Quota, Tensor | None]:
    """The capacities and, if there are any, each offered option's place among them or -1."""
    stock = Quota.read("capacity", None, {} if capacity is None else capacity)
    if not stock.labels:
        return stock, None
    if offered.labels == (None,):
        raise ValueError("`capacity` needs arms or candidates. Use `share`.")
    _require_known(stock.labels, "capacity", known, offered)
    limits.refuse_above(len(stock.labels), limits.MAX_QUOTAS, "capacities", "List the scarce ones.")
    return stock, torch.from_numpy(np.append(-1, stock.places(offered.labels)))


def _require_known(labels: Sequence[Any], name: str, known: Actions, offered: Actions) -> None:
    every = {columns.level_key(label): label for label in (*known.labels, *offered.labels)}
    role = "arm" if known.candidate is None else "candidate"
    positions(pd.Series(labels, name=name, dtype=object), [*every.values()], role)


def read_quotas(roles: Roles, **settings: Any) -> tuple[Quota, ...]:
    quotas = []
    for setting, given in settings.items():
        if not isinstance(given, Mapping | None):
            raise TypeError(f"`{setting}` goes by column, such as {{'region': {{'north': 100}}}}.")
        for source, rows in sorted((given or {}).items(), key=lambda pair: str(pair[0])):
            if source in (*roles.outcomes, roles.treatment, roles.dose, roles.candidate):
                raise ValueError(f"`{setting}` names {source!r}, which is not known beforehand.")
            quotas.append(Quota.read(setting, source, rows))
    count = sum(len(quota.labels) for quota in quotas)
    limits.refuse_above(count, limits.MAX_QUOTAS, "limits by group", "Merge groups.")
    return tuple(quotas)


@dataclass(frozen=True)
class Restrictions:
    """Reads each row's groups, and which of the `offered` options it may get."""

    known: Actions
    offered: Actions
    quotas: tuple[Quota, ...] = ()
    eligible: Any = None

    def require_groups(self, groups: Tensor | None) -> None:
        for k, quota in enumerate(self.quotas):
            assert groups is not None
            quota.require_rows(quota.sizes(groups[:, k]))

    def added(self, log: Log, table: Table, index: pd.Index, rows: Any = slice(None)) -> Log:
        """`rows` are the places of the log's rows in the table, which has this index."""
        if self.quotas:
            frame = as_frame(table, names := [quota.source for quota in self.quotas])
            require_columns(frame, names)
            groups = np.stack([_groups(frame[q.source], q)[rows] for q in self.quotas], 1)
            log = replace(log, groups=torch.from_numpy(groups).to(log.x.device))
        if self.eligible is not None:
            eligible = torch.from_numpy(self._eligible(table, index, rows))
            log = replace(log, eligible=eligible.to(log.x.device))
        return log

    def _eligible(self, table: Table, index: pd.Index, rows: Any) -> np.ndarray:
        """Shaped (rows, 1), or (rows, options) with no column for the control."""
        given = self.eligible
        if isinstance(given, bool | np.bool_):
            given = np.full(len(index), given)
        if isinstance(given, Hashable):
            require_columns(frame := as_frame(table, [given]), [given])
            given = frame[given]
        if isinstance(given, np.ndarray | list) and np.shape(given) == (len(index),):
            given = pd.Series(given, index, name="eligible")
        if isinstance(given, pd.Series):
            return _flags(aligned(given, index).iloc[rows])[:, None]
        given = as_table(given, "eligible")
        frame = aligned(as_frame(given, getattr(given, "column_names", ())), index).iloc[rows]
        _require_known(list(frame.columns), "eligible", self.known, self.offered)
        place = Quota(labels=tuple(frame.columns)).places(self.offered.labels)
        if (place < 0).any() or len(set(map(columns.level_key, frame.columns))) < frame.shape[1]:
            absent = (label for label, k in zip(self.offered.labels, place, strict=True) if k < 0)
            raise ValueError(
                f"`eligible` needs one column for each candidate, and lacks [{listing(absent)}]. "
                "To offer fewer, pass `candidates`."
            )
        return np.stack([_flags(frame.iloc[:, k]) for k in place], 1)


def _groups(column: pd.Series, quota: Quota) -> np.ndarray:
    codes, labels = columns.read_labels(column)
    return np.append(quota.places(labels), -1)[codes]


def _flags(column: pd.Series) -> np.ndarray:
    values = columns.read_complete(column, "eligible")
    if (odd := (values != 0) & (values != 1)).any():
        raise ValueError(f"`eligible` must be true or false, not {listing(values[odd], 1)}.")
    return values == 1
