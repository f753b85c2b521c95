"""Saving and loading: one safetensors file, whose header holds the structure as JSON."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from causal_ppl.models.policy import Policy, PolicyFactor
from causal_ppl.models.primitive import Positions, Primitive
from causal_ppl.models.terms import Factor

FORMAT = 1
MAX_NODES = 100_000
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "list": list, "Positions": Positions}


class ModelFileError(ValueError):
    """A file that cannot be opened as a model."""


class _Writer:
    """Turns a model into JSON, setting tensors aside."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.shared: dict[int, int] = {}

    def tensor(self, value: Tensor) -> str:
        name = str(len(self.tensors))
        self.tensors[name] = value.detach().cpu().contiguous().clone()
        return name

    def __call__(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Primitive | PolicyFactor | Tensor) or is_dataclass(value):
            if id(value) in self.shared:
                return ["same", self.shared[id(value)]]
            encoded = self._object(value)
            self.shared[id(value)] = len(self.shared)
            return encoded
        if isinstance(value, Factor):
            return ["Factor", *value]
        if isinstance(value, Policy):
            return ["Policy", value.inputs, self(value.factors)]
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return ["array", self.tensor(torch.tensor(value))]
        if isinstance(value, pd.DataFrame):
            return [
                "frame",
                self(value.index),
                self(value.columns),
                *(self(c.to_numpy()) for _, c in value.items()),
            ]
        if isinstance(value, pd.Index):
            return ["index", self(list(value.names)), self(value.tolist())]
        if isinstance(value, pd.Timestamp):
            return ["time", value.isoformat()]
        if isinstance(value, dict):
            return ["dict", *([self(key), self(item)] for key, item in value.items())]
        if isinstance(value, tuple | list | range | set | frozenset | np.ndarray | pd.Series):
            kind = type(value).__name__
            return [kind if kind in _SEQUENCES else "list", *map(self, value)]
        raise TypeError(
            f"{value!r} cannot be saved. Labels and settings must be text, numbers or timestamps."
        )

    def _object(self, value: Any) -> list:
        if isinstance(value, Tensor):
            return ["tensor", self.tensor(value)]
        if isinstance(value, Primitive):
            return ["primitive", value.key, self(value.operands), self(value.settings)]
        if isinstance(value, PolicyFactor):
            return ["factor", value.key, self(value.settings)]
        saved = [part.name for part in fields(value) if part.metadata.get("saved", True)]
        return [
            "record",
            type(value).__name__,
            {name: self(getattr(value, name)) for name in saved},
        ]


class _Reader:
    """Rebuilds a model. It constructs only listed classes, and imports nothing."""

    def __init__(self, tensors: dict[str, Tensor], records: dict[str, type]) -> None:
        self.tensors, self.records = tensors, records
        self.shared: list[Any] = []
        self.sizes: dict[Primitive, int] = {}

    def __call__(self, encoded: Any) -> Any:
        if not isinstance(encoded, list):
            return encoded
        kind, *parts = encoded
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](map(self, parts))
        match kind:
            case "same":
                return self.shared[parts[0]]
            case "Factor":
                return Factor(*parts)
            case "Policy":
                return Policy(parts[0], self(parts[1]))
            case "array":
                return self.tensors[parts[0]].numpy()
            case "frame":
                index, columns, *values = map(self, parts)
                return pd.DataFrame(dict(enumerate(values)), index=index).set_axis(columns, axis=1)
            case "index":
                names, labels = map(self, parts)
                if len(names) > 1:
                    return pd.MultiIndex.from_tuples(labels, names=names)
                return pd.Index(labels, name=names[0], tupleize_cols=False)
            case "time":
                return pd.Timestamp(parts[0])
            case "dict":
                return {self(key): self(item) for key, item in parts}
        value = self._object(kind, parts)
        self.shared.append(value)
        return value

    def _object(self, kind: str, parts: list) -> Any:
        if kind == "tensor":
            return self.tensors[parts[0]]
        if kind == "record":
            return self.records[parts[0]](**{name: self(item) for name, item in parts[1].items()})
        registry: dict = {"primitive": Primitive.registry, "factor": PolicyFactor.registry}[kind]
        if parts[0] not in registry:
            raise ModelFileError(
                f"The model uses the {kind} {parts[0].removeprefix('user.')!r}, which is not "
                "defined here. Import or define that class, then load again."
            )
        if kind == "factor":
            return registry[parts[0]](**self(parts[1]))
        node = registry[parts[0]](*self(parts[1]), **self(parts[2]))
        self.sizes[node] = 1 + sum(self.sizes[operand] for operand in node.operands)
        if self.sizes[node] > MAX_NODES:
            raise ValueError("a program is too large")
        return node


def _digest(structure: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(structure.encode())
    for name in sorted(tensors):
        digest.update(f"{name}{tensors[name].dtype}{list(tensors[name].shape)}".encode())
        digest.update(tensors[name].numpy().tobytes())
    return digest.hexdigest()


def write(content: Any, path: str | os.PathLike) -> None:
    """Write beside the target and then rename, so that a failure leaves an earlier file whole."""
    writer = _Writer()
    structure = json.dumps(writer(content), separators=(",", ":"))
    header = {
        "causal_ppl": str(FORMAT),
        "structure": structure,
        "sha256": _digest(structure, writer.tensors),
    }
    target = Path(path).expanduser().resolve()
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, "model")
        with draft.open("wb") as file:
            file.write(safetensors.torch.save(writer.tensors, header))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)


def read(path: str | os.PathLike, records: list[type], build: Callable[[Any], Any]) -> Any:
    """`build` of what `write` was given. `records` lists the dataclasses that may be constructed."""
    try:
        with safetensors.safe_open(Path(path).expanduser(), "pt") as file:
            header = file.metadata()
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
    except (ModelFileError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:
        raise ModelFileError(
            f"{path} is not a causal_ppl model, or is truncated or damaged ({str(error)[:200]}). "
            "Save the model again."
        ) from error
