"""Getting a pandas table, and finding named columns in it."""

import difflib
import re
import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import pyarrow

SEPARATORS = ";\t|,"


type Table = pd.DataFrame | pyarrow.Table

# Left to itself, Arrow turns integers with nulls into floats, which merges large ids.
_INTEGERS = {
    pyarrow.from_numpy_dtype(dtype.numpy_dtype): dtype
    for dtype in (
        pd.api.types.pandas_dtype(f"{sign}Int{bits}")
        for sign in ("", "U")
        for bits in (8, 16, 32, 64)
    )
}


def as_table(data: Any, name: str = "data") -> Table:
    """The caller's table as pandas or Arrow, with no copy."""
    if isinstance(data, pd.DataFrame):
        return data
    if hasattr(data, "__arrow_c_stream__") and not isinstance(data, pd.Series):
        return pyarrow.table(data)
    raise TypeError(
        f"`{name}` must be a pandas, polars or Arrow table with named columns, not "
        f"{type(data).__name__}. Wrap it in pandas.DataFrame, or compute it if it is lazy."
    )


def snapshot(table: Table) -> Table:
    """The table as it is now, whatever the caller does to theirs."""
    return table.copy(deep=False) if isinstance(table, pd.DataFrame) else table


def as_frame(data: Any, used: Iterable[Any], name: str = "data") -> pd.DataFrame:
    """The caller's table as pandas. Of an Arrow table, only the `used` columns are converted."""
    table = as_table(data, name)
    if isinstance(table, pd.DataFrame):
        return table
    names, wanted = table.column_names, {*map(str, used)}
    kept = [*wanted, *(table.schema.pandas_metadata or {}).get("index_columns", [])]
    chosen = table.select([i for i, column in enumerate(names) if column in kept])
    frame = chosen.to_pandas(types_mapper=_INTEGERS.get)
    if wanted.issubset(names):
        return frame
    # The message about an absent column looks for its likes among all the names.
    return frame.assign(**{column: np.nan for column in names if column not in kept})


def present(table: Table, names: Iterable[Any]) -> list[Any]:
    """Those of `names` that are columns of the table."""
    columns = set(table.columns if isinstance(table, pd.DataFrame) else table.column_names)
    return [name for name in names if isinstance(name, Hashable) and name in columns]


def as_names(names: Any, role: str) -> tuple[Hashable, ...]:
    """A list of column names, where one bare name also counts."""
    if names is None:
        return ()
    if isinstance(names, set | frozenset):
        return tuple(sorted(names, key=str))
    listed = [names] if isinstance(names, str) or not isinstance(names, Iterable) else [*names]
    if isinstance(names, pd.DataFrame) or not all(isinstance(n, Hashable) for n in listed):
        raise TypeError(f"`{role}` takes column names, not the columns' values.")
    return tuple(plain(name) for name in listed)


def plain(value: Any) -> Any:
    """A NumPy scalar as its Python equivalent."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        return pd.Index([value])[0]
    return value.item() if isinstance(value, np.generic) else value


def folded(name: Any) -> str:
    """A name without its case and its spacing."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


def listing(values: Iterable[Any], most: int = 8) -> str:
    shown = [repr(plain(value))[:60] for value in islice(values, most + 1)]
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
    labels = {folded(label)[:200]: label for label in frame.columns}
    wanted = folded(name)[:200]
    if any(level is not None and folded(level) == wanted for level in frame.index.names):
        return "It is a level of the index: make it a column with .reset_index()."
    for label in frame.columns:
        if isinstance(label, str) and label[:1].isspace() and _fields(label, ",") == [wanted]:
            return (
                f"The header {label!r} starts with a space: read the file again with "
                "skipinitialspace=True, or strip the names."
            )
    if wanted in labels:
        return (
            f"Did you mean {labels[wanted]!r}? The two differ only by case, spaces or type; "
            "rename the column."
        )
    for separator in SEPARATORS:
        if any(wanted in _fields(label, separator) for label in frame.columns):
            return (
                f"Several names sit in one header, joined by {separator!r}: read the file again "
                f"with sep={separator!r}."
            )
    for row, cells in enumerate(frame.iloc[:20, :200].itertuples(name=None)):
        flat = [part for cell in cells for part in (cell if isinstance(cell, tuple) else [cell])]
        if any(isinstance(cell, str) and wanted in _fields(cell, SEPARATORS) for cell in flat):
            return (
                f"It stands in row {row} instead, so there are title rows above the header: "
                "read the file again with skiprows= or header=."
            )
    close = difflib.get_close_matches(wanted, labels, n=3)
    if close:
        return f"Did you mean {listing(labels[label] for label in close)}?"
    return f"Its columns are {listing(frame.columns, 15)}."


def _fields(line: Any, separators: str) -> list[str]:
    return [folded(part).strip('"') for part in re.split(f"[{separators}]", str(line))]
