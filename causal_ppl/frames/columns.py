"""Reading one column as numbers or as labels, whatever its dtype."""

import unicodedata
from decimal import Decimal
from numbers import Real
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow

from causal_ppl.frames.table import listing, plain
from causal_ppl.frames.text import refuse_disguised_text
from causal_ppl.runtime import warn

Kind = Literal["number", "date", "duration", "label"]

_INFERRED: dict[str, Kind] = {
    **dict.fromkeys(
        ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"), "number"
    ),
    **dict.fromkeys(("date", "datetime", "datetime64", "period"), "date"),
    **dict.fromkeys(("timedelta", "timedelta64"), "duration"),
}
LARGEST = 1e300  # sums of larger numbers overflow; exports write them for infinity
_TRUTH = {"true": "1", "false": "0"}


def level_key(value: Any) -> str:
    """The text by which labels are matched, so that 1, 1.0, True and "1" are one level."""
    value = plain(value)
    if isinstance(value, int):
        return str(int(value))
    if not isinstance(value, str) and isinstance(value, Real | Decimal):
        number = float(value)
        return str(int(value)) if number.is_integer() else f"{number:.7g}"  # type: ignore[arg-type]
    if isinstance(value, pd.Interval):
        return f"{level_key(value.left)} to {level_key(value.right)}, closed {value.closed}"
    text = unicodedata.normalize("NFC", str(value).strip())
    return _TRUTH.get(text.lower(), text)


def is_categorical(column: pd.Series) -> bool:
    """Whether the user declared the column's values to be labels."""
    if isinstance(column.dtype, pd.ArrowDtype):
        return pyarrow.types.is_dictionary(column.dtype.pyarrow_dtype)
    return isinstance(column.dtype, pd.CategoricalDtype)


def kind_of(column: pd.Series) -> Kind:
    if is_categorical(column):
        return "label"
    if pd.api.types.is_numeric_dtype(column) or pd.api.types.is_bool_dtype(column):
        return "number"
    if column.dtype.kind == "m":
        return "duration"
    present = column.dropna()
    inferred = pd.api.types.infer_dtype(present, skipna=True)
    if inferred in _INFERRED:
        return _INFERRED[inferred]
    numeric = all(isinstance(value, Real | Decimal | np.bool_) for value in present)
    return "number" if numeric else "label"


def read_numbers(column: pd.Series, kind: Kind = "number") -> np.ndarray:
    """Float64 values with NaN for missing; dates and durations count in days."""
    if is_categorical(column):
        column = column.astype(object)
    found = kind_of(column)
    if found != kind and is_blank(column).all():
        return np.full(len(column), np.nan)
    if found != kind:
        values = distinct(column)[1]
        if found == "label":
            refuse_disguised_text(column.name, values)
        raise TypeError(
            f"Column {column.name!r} must hold {kind}s, but holds {found}s such as "
            f"{listing(values, 3)}. Convert it, for example with pandas.to_numeric, "
            "pandas.to_datetime or Series.map."
        )
    if kind != "number":
        return _days(column, kind)
    if pd.api.types.is_complex_dtype(column):
        raise TypeError(f"Column {column.name!r} holds complex numbers. Use their real part.")
    numbers = column.to_numpy(dtype=np.float64, na_value=np.nan)
    refuse_infinite(column.name, np.abs(numbers) > LARGEST)
    return numbers


def _days(column: pd.Series, kind: Kind) -> np.ndarray:
    # Microseconds reach the year 9999, which databases use for "never"; nanoseconds do not.
    if kind == "duration":
        return pd.TimedeltaIndex(column).as_unit("us").to_numpy() / np.timedelta64(1, "D")
    if isinstance(column.dtype, np.dtype | pd.DatetimeTZDtype) and column.dtype.kind == "M":
        moments = pd.DatetimeIndex(pd.to_datetime(column, utc=True)).tz_localize(None).as_unit("us")
        return (moments.to_numpy() - np.datetime64(0, "us")) / np.timedelta64(1, "D")
    codes, dates = distinct(column)
    starts = (date.start_time if isinstance(date, pd.Period) else date for date in dates)
    return np.array([*(pd.Timestamp(date).timestamp() / 86_400 for date in starts), np.nan])[codes]


def read_complete(column: pd.Series, role: str) -> np.ndarray:
    """Numbers that may not be missing."""
    values = read_numbers(column)
    refuse_missing(column.name, np.isnan(values), role)
    return values


def refuse_infinite(name: Any, infinite: np.ndarray) -> None:
    if count := int(infinite.sum()):
        raise ValueError(
            f"Column {name!r} is infinite in {count:,} rows (or beyond {LARGEST:g}). Correct "
            "those values, or drop the rows."
        )


def refuse_missing(name: Any, missing: np.ndarray, role: str, advice: str = "") -> None:
    if count := int(missing.sum()):
        raise ValueError(
            f"Column {name!r} ({role}) is missing in {count:,} of {len(missing):,} rows. {advice}"
            "Fill them in, or drop those rows yourself if they are missing by pure chance or are "
            "not data (notes, totals). pandas reads the labels 'None' and 'NA' as missing unless "
            "keep_default_na=False."
        )


def is_blank(column: pd.Series) -> np.ndarray:
    if pd.api.types.is_numeric_dtype(column):
        return column.isna().to_numpy(dtype=bool)
    values = column.to_numpy(dtype=object)
    return pd.isna(values) | np.array([isinstance(v, str) and not v.strip() for v in values], bool)


def empty_rows(frame: pd.DataFrame, first: Any = None) -> np.ndarray:
    """Rows blank in every column. A `first` column that is seldom blank saves reading the rest."""
    empty = np.ones(len(frame), dtype=bool) if first is None else is_blank(frame[first]).copy()
    for _, column in frame.items():
        if not empty.any():
            break
        empty[empty] = is_blank(column[empty])
    return empty


def warn_if_shifted(frame: pd.DataFrame) -> None:
    """Given more values than names, `read_csv` makes an index and moves each name one column."""
    last, index = frame.columns[-1], frame.index
    emptied = len(frame) and not str(last).startswith("Unnamed") and frame.iloc[:, -1].isna().all()
    if emptied and index.names == [None] and not index.equals(pd.RangeIndex(len(frame))):
        warn(
            f"The last column, {last!r}, is empty, and the index has no name. If the file's rows "
            "end with a separator, every column is under the wrong name: read it again with "
            "index_col=False."
        )


def distinct(column: pd.Series) -> tuple[np.ndarray, list[Any]]:
    """A code per row, -1 where missing, and the value of each code as it is spelled."""
    try:
        codes, values = pd.factorize(column)
    except (TypeError, NotImplementedError) as error:
        raise TypeError(
            f"Column {column.name!r} holds lists or other containers. Give each part a column."
        ) from error
    return codes, [plain(value) for value in values.tolist()]


def merged(codes: np.ndarray, values: list[Any]) -> tuple[np.ndarray, dict[str, Any]]:
    """`distinct`'s result with blanks as -1, and one code and label for each `level_key`."""
    labels: dict[str, Any] = {}
    keys = [level_key(value) for value in values]
    for key, value in zip(keys, values, strict=True):
        labels.setdefault(key, value)
    labels.pop("", None)
    place = {key: code for code, key in enumerate(labels)}
    return np.array([*(place.get(key, -1) for key in keys), -1], dtype=np.int64)[codes], labels


def read_labels(column: pd.Series) -> tuple[np.ndarray, list[Any]]:
    """A code per row, -1 where missing or blank, and the label of each code."""
    codes, labels = merged(*distinct(column))
    return codes, list(labels.values())


def read_ids(column: pd.Series, role: str) -> tuple[np.ndarray, np.ndarray]:
    """A code per row of a column that may not be missing, and the `level_key` of each code."""
    codes, labels = merged(*distinct(column))
    refuse_missing(column.name, codes < 0, role)
    return codes, np.array(list(labels), dtype=object)
