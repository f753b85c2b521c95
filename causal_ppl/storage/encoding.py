"""Records, tensors, labels and tables as JSON. It knows no class of the library."""

import datetime
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from causal_ppl.frames.table import plain

# Far above any fitted model. It keeps a small damaged file from unfolding into a huge one.
MAX_PARTS = 5_000_000

# Labels that are saved as their text: the type, and how to read it back.
_TEXTS: dict[str, tuple[Any, Callable[[str], Any]]] = {
    "float": (float, float),  # only inf and nan, which JSON lacks
    "decimal": (Decimal, Decimal),
    "time": (datetime.datetime, pd.Timestamp),
    "date": (datetime.date, datetime.date.fromisoformat),
    "duration": (datetime.timedelta, pd.Timedelta),
}


@dataclass(eq=False)
class Record:
    """A tagged object of the schema."""

    tag: str
    fields: dict[str, Any]


class Writer:
    """Turns values into JSON, setting tensors aside. `describe` makes a `Record` of an object."""

    def __init__(self, describe: Callable[[Any], Record | None]) -> None:
        self.describe = describe
        self.tensors: dict[str, Tensor] = {}
        self.shared: dict[int, tuple[int, Any]] = {}  # the object is kept, so that its id is too

    def tensor(self, value: Tensor) -> str:
        name = str(len(self.tensors))
        self.tensors[name] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        return name

    def __call__(self, value: Any) -> Any:
        value = plain(value)
        if value is None or value is pd.NA:
            return None
        if isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
            return value
        if id(value) in self.shared:
            return ["same", self.shared[id(value)][0]]
        if isinstance(value, Tensor):
            encoded: list = ["tensor", self.tensor(value)]
        elif record := self.describe(value):
            encoded = ["record", record.tag, {k: self(part) for k, part in record.fields.items()}]
        else:
            return self._plain(value)
        self.shared[id(value)] = len(self.shared), value
        return encoded

    def _plain(self, value: Any) -> list:
        for name, (kind, _) in _TEXTS.items():
            if isinstance(value, kind):
                return [name, str(value)]
        match value:
            case np.ndarray() if value.dtype.kind in "biuf":
                return ["array", self.tensor(torch.from_numpy(value.copy()))]
            case pd.DataFrame():
                columns = [column.to_numpy() for _, column in value.items()]
                return ["frame", *map(self, (value.index, value.columns, *columns))]
            case pd.Series():
                return ["series", *map(self, (value.index, value.name, value.to_numpy()))]
            case pd.Index():
                unnamed = value.set_names([None] * value.nlevels)  # a name may be a number
                levels = zip(
                    value.names, map(unnamed.get_level_values, range(value.nlevels)), strict=True
                )
                # Left to infer, pandas would turn an arm 1 that stands beside a dose 0.5 into 1.0.
                parts = [(name, part.tolist(), part.dtype == object) for name, part in levels]
                return ["index", *map(self, parts)]
            case pd.Interval():
                return ["interval", *map(self, (value.left, value.right, value.closed))]
            case pd.Period():
                return ["period", str(value.start_time), value.freqstr]
            case Mapping():
                return ["dict", *([self(key), self(item)] for key, item in value.items())]
            case set() | frozenset():
                return ["list", *map(self, sorted(value, key=str))]
            # A named tuple would come back without its names.
            case Collection() if not isinstance(value, bytes) and not hasattr(value, "_fields"):
                return ["tuple" if isinstance(value, tuple) else "list", *map(self, value)]
        raise TypeError(
            f"{repr(value)[:80]} cannot be saved. Labels and settings must be text, numbers or "
            "dates, or lists and dicts of those."
        )


class Reader:
    """Turns JSON back into plain values and `Record`s."""

    shareable: tuple[str, ...] = ("tensor", "record")

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors
        self.shared: list[tuple[Any, int]] = []
        self.parts = 0  # a shared object's parts count each time that it is used

    def __call__(self, encoded: Any) -> Any:
        self.parts += 1
        if self.parts > MAX_PARTS:
            raise ValueError("it has too many parts")
        if not isinstance(encoded, list):
            return encoded
        match encoded:
            case ["same", int(number)]:
                value, size = self.shared[number]
                self.parts += size
                return value
            case [str(kind), *_] if kind in self.shareable:
                before = self.parts
                value = self.read_object(encoded)
                self.shared.append((value, self.parts - before))
                return value
            case [str(kind), str(text)] if kind in _TEXTS:
                return _TEXTS[kind][1](text)
            case ["array", str(name)]:
                return self.tensors.pop(name).numpy()
            case ["dict", *pairs]:
                return {self(key): self(item) for key, item in pairs}
        return self.read_container(encoded[0], [self(part) for part in encoded[1:]])

    def read_object(self, encoded: list) -> Any:
        match encoded:
            case ["tensor", str(name)]:
                return self.tensors.pop(name)
            case ["record", str(tag), dict(fields)]:
                return Record(tag, {key: self(part) for key, part in fields.items()})
        raise ValueError(f"a {encoded[0]} is malformed")

    def read_container(self, kind: str, parts: list) -> Any:
        match kind, parts:
            case "frame", [pd.Index() as index, pd.Index() as names, *values]:
                columns = {i: _series(index, None, column) for i, column in enumerate(values)}
                return pd.DataFrame(columns, index=index).set_axis(names, axis=1)
            case "series", [pd.Index() as index, name, values]:
                return _series(index, name, values)
            case "index", _:
                levels = [
                    pd.Index(labels, object if untyped else None, name=name, tupleize_cols=False)
                    for name, labels, untyped in parts
                ]
                return levels[0] if len(levels) == 1 else pd.MultiIndex.from_arrays(levels)
            case "interval", [left, right, str(closed)]:
                return pd.Interval(left, right, closed)
            case "period", [str(start), str(frequency)]:
                return pd.Period(start, frequency)
        return {"tuple": tuple, "list": list}[kind](parts)


def _series(index: pd.Index, name: Any, values: Any) -> pd.Series:
    if not isinstance(values, list | np.ndarray):
        raise ValueError("a table is malformed")
    return pd.Series(values, index=index, name=name)
