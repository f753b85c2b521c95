"""Getting a pandas table, and finding named columns in it."""

import difflib
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow


def as_frame(data: Any, name: str = "data") -> pd.DataFrame:
    """The caller's table as pandas; polars and Arrow tables are converted."""
    if isinstance(data, pd.DataFrame):
        return data
    if hasattr(data, "__arrow_c_stream__") and not isinstance(data, pd.Series):
        return pyarrow.table(data).to_pandas()
    raise TypeError(
        f"`{name}` must be a pandas, polars or Arrow table with named columns, not "
        f"{type(data).__name__}. Wrap it in pandas.DataFrame, or compute it if it is lazy."
    )


def as_names(names: Any, role: str) -> tuple[Hashable, ...]:
    """A list of column names, where one bare name also counts."""
    if names is None:
        return ()
    if isinstance(names, set | frozenset):
        return tuple(sorted(names, key=str))
    listed = [names] if isinstance(names, str) or not isinstance(names, Iterable) else names
    if isinstance(names, pd.DataFrame) or not all(isinstance(n, Hashable) for n in listed):
        raise TypeError(f"`{role}` takes column names, not the columns' values.")
    return tuple(plain(name) for name in listed)


def plain(value: Any) -> Any:
    """A NumPy scalar as its Python equivalent."""
    return value.item() if isinstance(value, np.generic) else value


def listing(values: Iterable[Any], most: int = 8) -> str:
    shown = [repr(plain(value))[:60] for value in list(values)[: most + 1]]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "")


def require_choice(value: Any, valid: Sequence[Any], name: str) -> None:
    if not isinstance(value, Hashable) or value not in valid:
        raise ValueError(f"`{name}` must be one of {listing(valid, 30)}, not {value!r}.")


def require_columns(frame: pd.DataFrame, names: Iterable[Hashable], table: str = "data") -> None:
    present = list(frame.columns)
    repeated = set(frame.columns[frame.columns.duplicated()])
    known = set(present)
    for name in names:
        if name in repeated:
            raise ValueError(
                f"Column {name!r} appears {present.count(name)} times in the {table}. "
                "Drop or rename the duplicates."
            )
        if name not in known:
            raise ValueError(f"Column {name!r} is not in the {table}. {_hint(frame, name)}")


def _hint(frame: pd.DataFrame, name: Hashable) -> str:
    """The likeliest reason that a column is absent."""
    labels = {str(label).strip().casefold(): label for label in frame.columns}
    wanted = str(name).strip().casefold()
    if wanted in labels:
        return (
            f"Did you mean {labels[wanted]!r}? The two differ only by case, spaces or type; "
            "rename the column."
        )
    for separator in ";\t|,":
        if any(wanted in map(str.strip, label.split(separator)) for label in labels):
            return (
                f"Several names sit in one header, joined by {separator!r}: read the file again "
                f"with sep={separator!r}."
            )
    for row, cells in enumerate(frame.head(20).itertuples(name=None)):
        flat = [part for cell in cells for part in (cell if isinstance(cell, tuple) else [cell])]
        if any(wanted in map(str.strip, str(cell).casefold().split(";")) for cell in flat):
            return (
                f"It stands in row {row} instead, so there are title rows above the header: "
                "read the file again with skiprows= or header=."
            )
    close = difflib.get_close_matches(wanted, labels, n=3)
    if close:
        return f"Did you mean {listing(labels[label] for label in close)}?"
    return f"Its columns are {listing(frame.columns, 15)}."
