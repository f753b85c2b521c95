"""Reading one column as numbers or as labels, whatever its dtype."""

import re
from collections.abc import Iterable
from decimal import Decimal
from numbers import Real
from typing import Any, Literal

import numpy as np
import pandas as pd

from causal_ppl.frames.table import listing, plain

Kind = Literal["number", "date", "duration", "label"]

FEW_CODES = 12
_INFERRED: dict[str, Kind] = {
    **dict.fromkeys(
        ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"), "number"
    ),
    **dict.fromkeys(("date", "datetime", "datetime64"), "date"),
    **dict.fromkeys(("timedelta", "timedelta64"), "duration"),
}
_NUMBER = re.compile(
    r"['(+\-−–$€£¥₹\s]{0,4}(?:[A-Z]{3} )?[.,]?\d[\d.,'’\s]{0,40}(?:[eE][+-]?\d{1,3})?"
    r"[%$€£)\-\s]{0,3}(?: [A-Za-z]{1,3})?"
)
_DATE = re.compile(
    r"(?:\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d{1,2}[- ][A-Za-z]{3,9}[- ]\d{2,4}"
    r"|[A-Za-z]{3,9}\.? \d{1,2},? \d{4})(?:[ T].{0,30})?"
)
_NO_VALUE = {"n/a", "na", "nan", "null", "none", "#n/a", "-", "?", "."}


def level_key(value: Any) -> str:
    """The text by which labels are matched, so that 1, 1.0, True and "1" are one level."""
    value = plain(value)
    if isinstance(value, Real | Decimal):
        whole = np.isfinite(float(value)) and value == int(value)  # type: ignore[call-overload]
        return str(int(value)) if whole else f"{float(value):.7g}"  # type: ignore[call-overload]
    return str(value).strip()


def kind_of(column: pd.Series) -> Kind:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return "label"
    if pd.api.types.is_numeric_dtype(column) or pd.api.types.is_bool_dtype(column):
        return "number"
    inferred = pd.api.types.infer_dtype(column.dropna(), skipna=True)
    if inferred.startswith("mixed") and all(isinstance(v, Real | Decimal) for v in column.dropna()):
        return "number"
    return _INFERRED.get(inferred, "label" if column.notna().any() else "number")


def read_numbers(column: pd.Series, kind: Kind = "number") -> np.ndarray:
    """Float64 values with NaN for missing; dates and durations count in days."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    found = kind_of(column)
    if found != kind and column.isna().all():
        return np.full(len(column), np.nan)
    if found != kind:
        refuse_disguised_text(column.name, column.dropna().unique())
        raise TypeError(
            f"Column {column.name!r} must hold {kind}s, but holds {found}s such as "
            f"{listing(column.dropna().unique(), 3)}. Convert it, for example with "
            "pandas.to_numeric, pandas.to_datetime or Series.map."
        )
    if kind == "date":
        column = pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC")
    if kind != "number":
        column = pd.to_timedelta(column) / pd.Timedelta(days=1)
    if pd.api.types.is_complex_dtype(column):
        raise TypeError(f"Column {column.name!r} holds complex numbers. Use their real part.")
    values = column.to_numpy(dtype=np.float64, na_value=np.nan)
    if infinite := int(np.isinf(values).sum()):
        raise ValueError(
            f"Column {column.name!r} is infinite in {infinite:,} rows. Correct those values, or "
            "drop the rows."
        )
    return values


def read_complete(column: pd.Series, role: str) -> np.ndarray:
    """Numbers that may not be missing."""
    values = read_numbers(column)
    refuse_missing(column.name, np.isnan(values), role)
    return values


def refuse_missing(name: Any, missing: np.ndarray, role: str) -> None:
    if count := int(missing.sum()):
        raise ValueError(
            f"Column {name!r} ({role}) is missing in {count:,} of {len(missing):,} rows. Fill them "
            "in, or drop those rows yourself if they are missing at random or are not data "
            "(notes, totals)."
        )


def is_blank(column: pd.Series) -> np.ndarray:
    blank = column.isna().to_numpy()
    if pd.api.types.is_string_dtype(column.dtype):
        return blank | (column.astype(str).str.strip() == "").to_numpy(dtype=bool, na_value=True)
    return blank


def read_labels(column: pd.Series) -> tuple[np.ndarray, list[Any]]:
    """A code per row, -1 where missing or blank, and the label of each code."""
    try:
        codes, uniques = pd.factorize(column)
    except TypeError as error:
        raise TypeError(
            f"Column {column.name!r} holds lists or other containers. Give each part a column."
        ) from error
    labels = [plain(label) for label in uniques]
    filled = np.array([level_key(label) != "" for label in labels], dtype=bool)
    renumbered = np.append(np.where(filled, filled.cumsum() - 1, -1), -1)
    return renumbered[codes], [label for label, keep in zip(labels, filled, strict=True) if keep]


def refuse_disguised_text(name: Any, labels: Iterable[Any]) -> None:
    """Numbers or dates held as text must never pass for categories."""
    texts = [str(label).strip() for label in list(labels)[:2_000]]
    dates = [text for text in texts if _DATE.fullmatch(text)]
    if 2 * len(dates) > len(texts):
        raise ValueError(
            f"Column {name!r} holds dates as text, such as {listing(dates, 2)}. Convert it with "
            "pandas.to_datetime, giving the format."
        )
    numbers = [text for text in texts if _NUMBER.fullmatch(text)]
    others = [text for text in texts if not _NUMBER.fullmatch(text)]
    only_blanks = all(text.casefold() in _NO_VALUE for text in others)
    if numbers and (len(numbers) > len(others) or only_blanks):
        odd = others + [text for text in numbers if not re.fullmatch(r"-?\d*\.?\d*", text)]
        raise ValueError(
            f"Column {name!r} holds numbers as text, such as {listing(odd or numbers, 3)}. Read "
            "the file with decimal=, thousands= or na_values=, or strip the symbols and use "
            "pandas.to_numeric. If they are codes, use .astype('category')."
        )


def refuse_near_spellings(name: Any, spellings: Iterable[str], what: str) -> None:
    seen: dict[str, str] = {}
    for spelling in spellings:
        first = seen.setdefault(" ".join(spelling.casefold().split()), spelling)
        if first != spelling:
            raise ValueError(
                f"Column {name!r} has the {what} {first!r} and {spelling!r}, which differ only by "
                "case or spaces. Spell them alike, for example with .str.strip().str.lower(), or "
                "rename one if they really differ."
            )
