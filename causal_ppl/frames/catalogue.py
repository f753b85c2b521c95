"""Reading a table of candidates."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from causal_ppl.frames import columns, limits
from causal_ppl.frames.table import as_frame, as_table, listing, present, require_columns


def read_catalogue(
    table: Any, candidate: Hashable, logged: Sequence[Any], features: Sequence[Hashable]
) -> pd.DataFrame:
    """One row per candidate, indexed by its id, in an order that does not depend on the table's."""
    table = as_table(table, "candidates")
    # Without a column of ids, every column is searched for them.
    keyed = isinstance(table, pd.DataFrame) or present(table, [candidate])
    catalogue = as_frame(table, [candidate, *features] if keyed else table.column_names)
    limits.refuse_above(len(catalogue), limits.MAX_CANDIDATES, "candidates", "Shortlist them.")
    if candidate in catalogue.columns:
        require_columns(catalogue, [candidate], "catalogue")
        catalogue = catalogue.set_index(candidate)
    elif catalogue.index.name is None and catalogue.index.equals(pd.RangeIndex(len(catalogue))):
        _refuse_ids_elsewhere(catalogue, candidate, logged, features)
    unnamed = columns.is_blank(pd.Series(catalogue.index.to_flat_index()))
    catalogue = catalogue[~(unnamed & columns.empty_rows(catalogue))]
    ids = pd.Series(catalogue.index.to_flat_index(), name=candidate)
    codes, keys = columns.read_ids(ids, "the catalogue's ids")
    if len(keys) < len(codes) or not len(keys):
        raise ValueError(
            f"The catalogue needs one row for each id of {candidate!r}, but is empty or repeats "
            f"some ({listing(keys[np.bincount(codes) > 1], 3)})."
        )
    return catalogue.iloc[np.argsort(keys)]


def _refuse_ids_elsewhere(
    catalogue: pd.DataFrame,
    candidate: Hashable,
    logged: Sequence[Any],
    features: Sequence[Hashable],
) -> None:
    """Row numbers can pass for ids, and would then pair candidates with the wrong features."""
    wanted = set(map(columns.level_key, logged))
    numbers = [str(number) for number in range(len(catalogue))]
    enough = max(len(wanted.intersection(numbers)), min(len(wanted), len(numbers)) / 2)
    for name, column in catalogue.items():
        keys = [columns.level_key(value) for value in column]
        if name not in features and keys != numbers and len(wanted.intersection(keys)) >= enough:
            raise ValueError(
                f"The catalogue's column {name!r} holds the ids of {candidate!r}, and its index "
                f"does not. Pass candidates=table.set_index({name!r}), or name the index if it "
                "is the right one."
            )
