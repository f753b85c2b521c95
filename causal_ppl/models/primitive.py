"""The base of every program part: declared priors, pure arithmetic, and how it prints."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from pyro.nn import PyroModule
from torch import Tensor

from causal_ppl.frames.features import Names
from causal_ppl.frames.log import Inputs

Params = Mapping[str, Tensor]


@dataclass(frozen=True)
class Prior:
    """Independent zero-mean Normal weights, for inputs and an outcome in standard units.

    Attributes:
        shape: The weights' shape.
        scale: Their standard deviation, or its first guess if `tuned`.
        tuned: Choose the scale by the evidence.
        sparse: Give each slice along the first axis a scale of its own as well.
        start: Where training starts.
        jitter: The spread of a random start, for weights that must not start equal.
    """

    shape: tuple[int, ...] = ()
    scale: float = 1.0
    tuned: bool = False
    sparse: bool = False
    start: float = 0.0
    jitter: float = 0.0


class Positions(tuple[int, ...]):
    """Encoded columns by position, as opposed to a user's columns by name."""


@dataclass(frozen=True)
class View:
    """What a primitive needs in order to print: values, names and, maybe, an assumed arm."""

    values: Mapping["Primitive", Params]
    names: Names
    treated: bool | None = None


def number(value: float | Tensor) -> str:
    return f"{float(f'{float(value):.3g}') + 0.0:g}"


def bracketed(text: str) -> str:
    return f"({text})" if " " in text else text


def total(parts: list[str]) -> str:
    return " + ".join(part for part in parts if part != "0").replace("+ -", "- ") or "0"


def register(kind: Any, registry: dict[str, Any]) -> None:
    """Enter a class under the key by which saved models name it."""
    own = kind.__module__.startswith("causal_ppl.")
    kind.key = kind.__name__ if own else f"user.{kind.__name__}"
    registry[kind.key] = kind


class Primitive(PyroModule):
    """One node of a program. It holds no fitted values, and is never changed once built.

    A subclass declares `priors` and `compute`. Its constructor takes operands by position and
    JSON-like settings by keyword, and passes both on to this one. Defining the class registers
    it, so that saved models that use it can be loaded.
    """

    registry: ClassVar[dict[str, type["Primitive"]]] = {}
    key: ClassVar[str]
    cost: ClassVar[float] = 1.0  # minus the log prior of using it, in nats

    def __init_subclass__(cls) -> None:
        register(cls, Primitive.registry)

    def __init__(self, *operands: "Primitive", **settings: Any) -> None:
        super().__init__()
        self.operands = operands
        self.settings = settings

    def priors(self) -> dict[str, Prior]:
        return {}

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        """One value per row, from the operands' values. Must be pure, and must broadcast."""
        raise NotImplementedError

    def penalty(self, params: Params, inputs: Inputs) -> Tensor | None:
        """Residuals whose half sum of squares is added to the training loss."""
        return None

    def describe(self, view: View, scale: float) -> str:
        """The formula of `scale` times this node."""
        arguments = [operand.describe(view, 1.0) for operand in self.operands]
        return f"{number(scale)} * {type(self).__name__.lower()}({', '.join(arguments)})"

    @property
    def reads_action(self) -> bool:
        return any(operand.reads_action for operand in self.operands)

    def rebuilt(self, operands: tuple["Primitive", ...], **changes: Any) -> Self:
        return type(self)(*operands, **{**self.settings, **changes})

    def forward(self, inputs: Inputs, name: str = "") -> Tensor:
        """Sample the priors of this node and its operands with Pyro, then compute."""
        from causal_ppl.models.program import Program

        program = Program(self)
        return program.compute(program.sample(inputs, prefix=name), inputs)

    def extra_repr(self) -> str:
        settings = [f"{name}={value!r}" for name, value in self.settings.items()]
        return ", ".join([*map(repr, self.operands), *settings])


class Leaf(Primitive):
    """A primitive that reads columns.

    Args:
        columns: Column names, or None for all covariates. Outside an estimator, a `range` of
            positions in `inputs.x`.
    """

    def __init__(self, *operands: Primitive, columns: Any = None, **settings: Any) -> None:
        given = Positions(columns) if isinstance(columns, range) else columns
        super().__init__(*operands, columns=given, **settings)

    @property
    def columns(self) -> Positions:
        if not isinstance(self.settings["columns"], Positions):
            raise TypeError("Outside an estimator, give `columns` as a range of positions.")
        return self.settings["columns"]

    @property
    def reads_action(self) -> bool:
        return super().reads_action or any(column < 0 for column in self.columns)

    def bound(self, resolve: Callable[[Any], Positions]) -> Self:
        """This leaf with its column names turned into positions."""
        columns = self.settings["columns"]
        if isinstance(columns, Positions):
            return self
        return self.rebuilt(self.operands, columns=resolve(columns))

    def arguments(self, view: View) -> str:
        """The columns that it reads, those of the action first."""
        ordered = sorted(self.columns, key=lambda column: column >= 0)
        sources = dict.fromkeys(str(view.names[column].source) for column in ordered)
        shown = [*sources][:5] + [f"and {len(sources) - 5} more"] * (len(sources) > 5)
        return ", ".join(shown + [operand.describe(view, 1.0) for operand in self.operands])

    def describe(self, view: View, scale: float) -> str:
        return f"{number(scale)} * {type(self).__name__.lower()}({self.arguments(view)})"


class Linear(Primitive):
    """A weighted sum of fixed features, which are therefore its own Jacobian."""

    def features(self, inputs: Inputs) -> Tensor:
        """Shape (features, ...)."""
        raise NotImplementedError

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        return torch.tensordot(params["weight"], self.features(inputs), 1)
