"""A caller's table beside its encoded rows, which are in an order of their own."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from causal_ppl.frames import copies
from causal_ppl.frames.columns import warn_if_shifted
from causal_ppl.frames.log import Log
from causal_ppl.frames.ordering import hashed, occurrence, ranks
from causal_ppl.frames.schema import Roles, Schema, effective_weights
from causal_ppl.frames.table import Table, as_frame, require_columns
from causal_ppl.runtime import warn


class UsableRows(NamedTuple):
    """A table and its index, which of its rows count, and those rows."""

    table: Table
    labels: pd.Index
    keep: np.ndarray
    frame: pd.DataFrame

    @classmethod
    def of(cls, table: Table, roles: Roles) -> UsableRows:
        frame = as_frame(table, roles.columns)
        keep = roles.usable_rows(frame)
        if frame is table:
            warn_if_shifted(frame)
        return cls(table, frame.index, keep, frame if keep.all() else frame[keep])


@dataclass(frozen=True)
class Rows:
    """Exact copies of a row are one row of the log, with the weight of them all."""

    table: Table
    index: pd.Index
    place: np.ndarray  # for each row of the table, its row of the log, or -1 if it does not count
    log: Log
    offered: (
        int  # how many rows counted before any were set aside; for a block, those of all blocks
    )

    @classmethod
    def of(cls, usable: UsableRows, schema: Schema) -> Rows:
        table, index, keep, frame = usable
        log = schema.encode(frame)
        known = [log.known.treated, log.known.options, log.known.option, log.known.dose]
        extras = [log.weight, log.charges, *known, log.cluster, log.subject, log.levels]
        before = [torch.atleast_2d(part.t()) for part in (log.x, *extras) if part is not None]
        subject = ranks((column for part in before for column in part), len(log))
        distinct, counts, originals = subject, *np.ones((2, len(log)), dtype=np.int64)
        if subject.max() + 1 < len(log):
            result = ranks([log.option, log.dose, *log.y.T], len(log))
            distinct = ranks([subject, result], len(log))
            first, counts = np.unique(distinct, return_index=True, return_counts=True)[1:]
            originals = copies.originals(
                counts, subject[first], result[first], log.y.numpy()[first]
            )
            distinct = (originals.cumsum() - originals)[distinct] + (
                occurrence(distinct) % originals[distinct]
            )
        place = np.full(len(keep), -1)
        place[keep] = np.random.default_rng(0).permutation(originals.sum())[distinct]
        first, merged = np.unique(place[keep], return_index=True, return_counts=True)[1:]
        ordered = log[torch.from_numpy(first)]
        if len(ordered) < len(log):
            warn(
                f"{len(log) - len(ordered):,} of {len(log):,} rows are exact copies of others, far "
                "more than chance explains. Each keeps its weight, but counts once in folds and "
                "intervals. If a join made them, drop them."
            )
        weight = effective_weights(ordered.weight * torch.from_numpy(merged))
        return cls(table, index, place, replace(ordered, weight=weight), len(log))

    @property
    def keep(self) -> np.ndarray:
        return self.place >= 0

    @cached_property
    def source(self) -> np.ndarray:
        """For each row of the log, its first position in the table."""
        return np.flatnonzero(self.keep)[np.unique(self.place[self.keep], return_index=True)[1]]

    @cached_property
    def hashes(self) -> np.ndarray:
        """Of each log row's covariates, action and outcomes."""
        log = self.log
        return hashed((*log.profile, log.option, log.dose, *log.y.T), len(log))

    @cached_property
    def total_hash(self) -> int:
        """Identifies the whole table, in any order."""
        return int(self.hashes[self.place[self.keep]].sum())

    def column(self, name: Hashable) -> pd.Series:
        """Any column of the table, with all its rows."""
        frame = as_frame(self.table, [name])
        require_columns(frame, [name])
        return frame[name]

    def only(self, chosen: torch.Tensor) -> Rows:
        kept = chosen.cpu().numpy()
        renumbered = np.append(np.where(kept, kept.cumsum() - 1, -1), -1)
        return replace(self, place=renumbered[self.place], log=self.log[chosen])
