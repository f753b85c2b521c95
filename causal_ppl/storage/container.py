"""Saving and loading: one safetensors file, whose header holds the structure as JSON."""

import datetime
import hashlib
import json
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields, is_dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from causal_ppl.frames.table import plain
from causal_ppl.models.policy import Policy, PolicyFactor
from causal_ppl.models.primitive import Positions, Primitive
from causal_ppl.models.rules import Factor

FORMAT = 1
# Far above any fitted model. They keep a small damaged file from unfolding into a huge one.
MAX_PARTS = 5_000_000
MAX_FACTORS = 32

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "list": list, "Positions": Positions}
# Labels that are saved as their text: the type, and how to read it back.
_TEXTS: dict[str, tuple[Any, Callable[[str], Any]]] = {
    "float": (float, float),  # only inf and nan, which JSON lacks
    "decimal": (Decimal, Decimal),
    "time": (datetime.datetime, pd.Timestamp),
    "date": (datetime.date, datetime.date.fromisoformat),
    "duration": (datetime.timedelta, pd.Timedelta),
}


class ModelFileError(ValueError):
    """A file that cannot be opened as a model."""


class _Writer:
    """Turns a model into JSON, setting tensors aside."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.shared: dict[int, int] = {}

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
        if isinstance(value, Primitive | PolicyFactor | Tensor) or is_dataclass(value):
            if id(value) in self.shared:
                return ["same", self.shared[id(value)]]
            encoded = self._object(value)
            self.shared[id(value)] = len(self.shared)
            return encoded
        for name, (kind, _) in _TEXTS.items():
            if isinstance(value, kind):
                return [name, str(value)]
        return self._container(value)

    def _container(self, value: Any) -> list:
        match value:
            case Factor():
                return ["Factor", *map(self, value)]
            case Policy():
                return ["Policy", value.inputs, self(value.factors)]
            case np.ndarray() if value.dtype.kind in "biuf":
                return ["array", self.tensor(torch.from_numpy(value.copy()))]
            case pd.DataFrame():
                columns = [column.to_numpy() for _, column in value.items()]
                return ["frame", *map(self, (value.index, value.columns, *columns))]
            case pd.Series():
                return ["series", *map(self, (value.index, value.name, value.to_numpy()))]
            case pd.Index():
                levels = map(value.get_level_values, range(value.nlevels))
                # Left to infer, pandas would turn an arm 1 that stands beside a dose 0.5 into 1.0.
                parts = [(part.name, part.tolist(), part.dtype == object) for part in levels]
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
                kind = type(value).__name__
                return [kind if kind in _SEQUENCES else "list", *map(self, value)]
        raise _unsavable(value)

    def _object(self, value: Any) -> list:
        if isinstance(value, Tensor):
            return ["tensor", self.tensor(value)]
        if isinstance(value, Primitive):
            _require_rebuildable(value, value.operands)
            return ["primitive", value.key, self(value.operands), self(value.settings)]
        if isinstance(value, PolicyFactor):
            _require_rebuildable(value, ())
            return ["factor", value.key, self(value.settings)]
        if not type(value).__module__.startswith("causal_ppl."):
            raise _unsavable(value)
        saved = [part.name for part in fields(value) if part.metadata.get("saved", True)]
        parts = {name: self(getattr(value, name)) for name in saved}
        return ["record", type(value).__name__, parts]


def _unsavable(value: Any) -> TypeError:
    return TypeError(
        f"{repr(value)[:80]} cannot be saved. Labels and settings must be text, numbers or dates, "
        "or lists and dicts of those."
    )


def _require_rebuildable(part: Primitive | PolicyFactor, operands: tuple[Primitive, ...]) -> None:
    """Only the settings are saved, so a user's class must be the same when built from them."""
    if not part.key.startswith("user."):
        return
    problem = TypeError(
        f"{type(part).__name__} cannot be saved, because its `settings` do not rebuild it. Pass "
        "every argument of its constructor on to super().__init__, by keyword."
    )
    try:
        twin = type(part)(*operands, **part.settings)
    except TypeError as error:
        raise problem from error
    for name, value in vars(part).items():
        comparable = isinstance(
            value, int | float | str | list | tuple | dict | np.ndarray | Tensor
        )
        if comparable and repr(value) != repr(vars(twin).get(name)):
            raise problem


class _Reader:
    """Rebuilds a model. It constructs only listed classes, and imports nothing."""

    def __init__(self, tensors: dict[str, Tensor], records: dict[str, type]) -> None:
        self.tensors, self.records = tensors, records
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
            case ["tensor" | "record" | "primitive" | "factor", *_]:
                before = self.parts
                value = self._object(encoded)
                self.shared.append((value, self.parts - before))
                return value
            case [str(kind), str(text)] if kind in _TEXTS:
                return _TEXTS[kind][1](text)
            case ["array", str(name)]:
                return self.tensors.pop(name).numpy()
            case ["dict", *pairs]:
                return {self(key): self(item) for key, item in pairs}
        return _container(encoded[0], [self(part) for part in encoded[1:]])

    def _object(self, encoded: list) -> Any:
        match encoded:
            case ["tensor", str(name)]:
                return self.tensors.pop(name)
            case ["record", str(name), dict(parts)]:
                return self.records[name](**{key: self(part) for key, part in parts.items()})
            case ["primitive", str(key), operands, settings]:
                kind = _registered(Primitive.registry, key, "primitive")
                return kind(*self(operands), **self(settings))
            case ["factor", str(key), settings]:
                return _registered(PolicyFactor.registry, key, "policy factor")(**self(settings))
        raise ValueError(f"a {encoded[0]} is malformed")


def _container(kind: str, parts: list) -> Any:
    match kind, parts:
        case "Factor", [int(column), int(shape), float(knot) | int(knot)]:
            return Factor(column, shape, knot)
        case "Policy", [int(inputs), tuple(factors)]:
            return Policy(inputs, factors)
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
    if sum(isinstance(part, Factor) for part in parts) > MAX_FACTORS:
        raise ValueError("a term is too long")
    return _SEQUENCES[kind](parts)


def _series(index: pd.Index, name: Any, values: Any) -> pd.Series:
    if not isinstance(values, list | np.ndarray):
        raise ValueError("a table is malformed")
    return pd.Series(values, index=index, name=name)


def _registered(registry: Mapping[str, type], key: str, what: str) -> type:
    if key not in registry:
        raise ModelFileError(
            f"The model uses the {what} {key.removeprefix('user.')[:80]!r}, which is not defined "
            "here. Import or define that class, then load again."
        )
    return registry[key]


def _digest(structure: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(structure.encode())
    for name in sorted(tensors):
        digest.update(f"{name}{tensors[name].dtype}{list(tensors[name].shape)}".encode())
        digest.update(tensors[name].numpy().tobytes())
    return digest.hexdigest()


def write(content: Any, path: str | os.PathLike) -> None:
    """Write beside the target and then rename, so that a failure leaves an earlier file whole."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {target.parent}. Create it first.")
    writer = _Writer()
    structure = json.dumps(writer(content), separators=(",", ":"), allow_nan=False)
    header = {
        "causal_ppl": str(FORMAT),
        "structure": structure,
        "sha256": _digest(structure, writer.tensors),
    }
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, "model")
        with draft.open("wb") as file:
            file.write(safetensors.torch.save(writer.tensors, header))
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def read(path: str | os.PathLike, records: list[type], build: Callable[[Any], Any]) -> Any:
    """`build` of what `write` was given. `records` lists the dataclasses that may be built."""
    source = Path(path).expanduser()
    source.open("rb").close()  # safetensors reports every failure to open as a missing file
    try:
        with safetensors.safe_open(source, "pt") as file:
            header = file.metadata() or {}
            if "causal_ppl" not in header:
                raise ValueError("it has no format number")
            if int(header["causal_ppl"]) > FORMAT:
                raise ModelFileError(
                    f"{path} is in format {header['causal_ppl']}, newer than this version reads "
                    f"({FORMAT}). Upgrade causal-ppl."
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if header["sha256"] != _digest(header["structure"], tensors):
            raise ValueError("its checksum does not match")
        reader = _Reader(tensors, {record.__name__: record for record in records})
        return build(reader(json.loads(header["structure"])))
    except ModelFileError:
        raise
    except Exception as error:
        raise ModelFileError(
            f"{path} is not a causal_ppl model, or is truncated or damaged ({str(error)[:200]}). "
            "Save the model again."
        ) from error
