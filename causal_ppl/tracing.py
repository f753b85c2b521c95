"""Recording a function's torch calls, to repeat them on other values of the same shapes.

On one row, nearly all of a model's time goes to Python between the calls, and to work that does
not depend on the row. A recording has neither. `torch.compile` needs a C++ compiler, and graphs
from `torch.export` go through a dispatcher that is slower than these plain calls.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# These read nothing of a tensor but its shape and its type.
_SHAPE_ONLY = {"dim", "size", "numel", "__len__", "zeros_like", "ones_like", "full_like"}
_SHAPE_ONLY |= {"new_zeros", "new_ones", "new_full", "new_tensor", "new_empty", "empty_like"}
_LIKE_SECOND = {"to", "expand_as", "view_as"}


@dataclass
class _Step:
    function: Callable
    arguments: list[str]  # pieces of source, among which values are named
    results: list[tuple[str, Tensor]]
    mutates: bool


class _Recorder(TorchFunctionMode):
    """Values that depend on the inputs are named `v`, and all else is a constant."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.names = {id(tensor): f"v{place}" for place, tensor in enumerate(inputs)}
        self.kept, self.steps = list(inputs), list[_Step]()
        self.constants: dict[str, Any] = {}
        self.seen: dict[Any, str] = {}
        self.is_faithful = True

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, function.__name__
        read = _tensors(args[:1] if name in _LIKE_SECOND else [args, *kwargs.values()])
        if name in _SHAPE_ONLY or not any(id(tensor) in self.names for tensor in read):
            return function(*args, **kwargs)
        target = args[0] if name == "__setitem__" or name.endswith("_") else None
        version = target._version if isinstance(target, Tensor) else None
        arguments = [piece for value in args for piece in (*self.source(value), ",")]
        for key, value in kwargs.items():
            arguments += [f"{key}=", *self.source(value), ","]
        result = function(*args, **kwargs)
        mutates = version is not None and args[0]._version != version
        if mutates and id(args[0]) not in self.names:  # a constant, of which each run needs a copy
            self.steps.append(_Step(torch.clone, arguments[:1], [self.named(args[0])], False))
            arguments[0] = self.names[id(args[0])]
        made = _tensors([result])
        if mutates:
            self.steps.append(_Step(function, arguments, [], True))
        elif made and not any(result is tensor for tensor in read):
            results = [self.named(tensor) for tensor in made]
            results += [("", made[0])] * (not isinstance(result, Tensor))
            self.steps.append(_Step(function, arguments, results, False))
        elif not made and name != "__get__":  # Python saw a value, so it may branch on it
            self.is_faithful &= isinstance(result, bool)
            guard = [self.constant(function), "(", *arguments, ") is ", self.constant(result)]
            self.steps.append(_Step(_require, guard, [], True))
        return result

    def named(self, tensor: Tensor) -> tuple[str, Tensor]:
        self.names[id(tensor)] = f"v{len(self.kept)}"
        self.kept.append(tensor)  # or its id could be used again
        return self.names[id(tensor)], tensor

    def constant(self, value: Any) -> str:
        """Equal constants get one name, so that repeated work can be recognised."""
        key = repr(value)
        if isinstance(value, Tensor):
            value = value.clone()
            key = f"{value.shape} {value.dtype} {value.numpy().tobytes().hex()}"
        name = self.seen.setdefault(key, f"c{len(self.seen)}")
        self.constants.setdefault(name, value)
        return name

    def source(self, value: Any) -> list[str]:
        if isinstance(value, Tensor) and id(value) in self.names:
            return [self.names[id(value)]]
        if not isinstance(value, list | tuple) or not _tensors(value):
            return [self.constant(value)]
        return ["(", *(piece for part in value for piece in (*self.source(part), ",")), ")"]

    def lines(self, outputs: list[str]) -> list[str]:
        """Each distinct step that the outputs need."""
        same: dict[str, str] = {}
        done: dict[tuple, _Step] = {}
        steps = []
        for step in self.steps:
            step.arguments = [same.get(piece, piece) for piece in step.arguments]
            key = (step.function, *step.arguments)
            used = [self.kept[int(piece[1:])] for piece in step.arguments if _is_value(piece)]
            tensors = [*used, *(tensor for _, tensor in step.results)]
            if step.mutates or any(tensor._version for tensor in tensors):
                step.mutates = True
            elif (first := done.setdefault(key, step)) is not step:
                same |= {a[0]: b[0] for a, b in zip(step.results, first.results, strict=True)}
                continue
            steps.append(step)
        outputs = [same.get(piece, piece) for piece in outputs]
        needed, lines = set(outputs), [f"return {''.join(outputs)}"]
        for step in reversed(steps):
            names = [name for name, _ in step.results]
            if step.mutates or needed.intersection(filter(None, names)):
                needed.update(step.arguments)
                call = f"{self.constant(step.function)}({''.join(step.arguments)})"
                lines.append(f"{', '.join(names) or '_'} = {call}")
        return lines[::-1]


class Diverged(Exception):
    """These values would have taken the function down another branch."""


def _require(holds: bool) -> None:
    if not holds:
        raise Diverged


def _is_value(piece: str) -> bool:
    return piece[0] == "v" and piece[1:].isdigit()


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    nested = (_tensors(v) if isinstance(v, list | tuple) else [v] for v in values)
    return [value for part in nested for value in part if isinstance(value, Tensor)]


def recorded(function: Callable[..., tuple], *inputs: Tensor) -> Callable[..., tuple] | None:
    """A faster `function` of tensors on the CPU, or None if it reads numbers out of them.

    No shape may depend on the values. The source that is run holds only names made here.
    """
    with _Recorder(inputs) as recorder:
        outputs = function(*inputs)
    if not recorder.is_faithful:
        return None
    body = "\n    ".join(recorder.lines(recorder.source(tuple(outputs))))
    names = ", ".join(f"v{place}" for place in range(len(inputs)))
    exec(f"def run({names}):\n    {body}", recorder.constants)
    return recorder.constants["run"]
