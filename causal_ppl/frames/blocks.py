"""A Dask DataFrame dealt into blocks, each of which is a random sample that fits in memory."""

import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from causal_ppl.frames import columns
from causal_ppl.frames.ordering import occurrence
from causal_ppl.frames.schema import Roles
from causal_ppl.frames.table import present

BLOCK_ROWS, BLOCK_CELLS, LEAST_ROWS = 250_000, 10_000_000, 20_000
# Clusters stay whole if each block then has this many, and none has twice the rows that it should.
CLUSTERS_PER_BLOCK = 100
SLOTS = 4 * CLUSTERS_PER_BLOCK  # in each block, to count clusters by
BLOCK = "__block__"


def is_lazy(data: Any) -> bool:
    module = sys.modules.get("dask.dataframe")
    return module is not None and isinstance(data, module.DataFrame)


@dataclass(frozen=True)
class Blocks:
    """A row's block follows from its values, so a task that is run again finds the same."""

    data: Any
    used: tuple[Hashable, ...]  # the columns that decide it
    rows: int
    count: int
    whole: Hashable | None = None  # the column whose clusters stay whole
    split_clusters: tuple[str, ...] = ()  # the ids, if they are too large for that

    @classmethod
    def of(cls, data: Any, roles: Roles) -> Blocks:
        roles.check(data._meta)
        used = tuple(present(data._meta, dict.fromkeys(roles.columns)))
        rows, size = len(data), np.clip(BLOCK_CELLS // len(data.columns), LEAST_ROWS, None)
        blocks = cls(data, used, rows, max(1, -(-rows // int(min(size, BLOCK_ROWS)))))
        if roles.cluster is None or blocks.count == 1:
            return blocks
        ids = data[roles.cluster]
        filled = ids.map_partitions(_slots, blocks.count, meta=("slot", "int64")).value_counts()
        sizes = filled.compute().reindex(range(SLOTS * blocks.count), fill_value=0)
        sizes = sizes.to_numpy().reshape(SLOTS, blocks.count)
        is_even = sizes.sum(0).max() <= 2 * rows / blocks.count
        if is_even and np.count_nonzero(sizes) >= CLUSTERS_PER_BLOCK * blocks.count:
            return replace(blocks, whole=roles.cluster)
        keys = columns.read_ids(ids.drop_duplicates().compute(), "cluster")[1]
        return replace(blocks, split_clusters=tuple(sorted(keys)))

    def _dealt(self, kept: Sequence[Hashable]) -> Any:
        part = self.data[[*dict.fromkeys(kept)]]
        meta = part._meta.assign(**{BLOCK: 0})
        return part.map_partitions(_with_block, self.used, self.whole, self.count, meta=meta)

    def sample(self) -> pd.DataFrame:
        """The first block, with all columns."""
        dealt = self._dealt(self.data.columns)
        return dealt[dealt[BLOCK] == 0].compute().drop(columns=BLOCK)

    def map[T](
        self, work: Callable[[pd.DataFrame, int], T], first: int, extra: Sequence[Hashable] = ()
    ) -> list[T]:
        """Apply `work(rows, block)` to each block from the `first`, with any `extra` columns."""
        import dask

        if first >= self.count:
            return []
        dealt = self._dealt([*self.used, *present(self.data._meta, extra)])
        dealt = dealt[dealt[BLOCK] >= first]
        if self.count > 1:
            places = [*range(self.count), self.count - 1]
            dealt = dealt.set_index(BLOCK, divisions=places, drop=False)
        shared, parts = dask.delayed(work, traverse=False), dealt.to_delayed()
        tasks = [dask.delayed(_on)(shared, parts[k], k) for k in range(first, self.count)]
        return list(dask.compute(*tasks))


def _on[T](work: Callable[[pd.DataFrame, int], T], frame: pd.DataFrame, block: int) -> T:
    return work(frame.drop(columns=BLOCK).reset_index(drop=True), block)


def _hashes(table: pd.DataFrame | pd.Series) -> np.ndarray:
    return pd.util.hash_pandas_object(table, index=False).to_numpy()


def _slots(ids: pd.Series, count: int) -> pd.Series:
    return pd.Series((_hashes(ids) % np.uint64(SLOTS * count)).astype(np.int64), name="slot")


def _with_block(
    frame: pd.DataFrame,
    used: tuple[Hashable, ...],
    whole: Hashable | None,
    count: int,
    partition_info: dict | None = None,
) -> pd.DataFrame:
    if whole is not None:
        keys = _hashes(frame[whole])
    else:
        # Equal rows, which are common where all columns are discrete, must not travel together.
        keys, number = _hashes(frame[list(used)]), (partition_info or {}).get("number", 0)
        keys = pd.util.hash_array(keys + (occurrence(keys) + (number << 32)).astype(np.uint64))
    return frame.assign(**{BLOCK: (keys % np.uint64(count)).astype(np.int64)})
