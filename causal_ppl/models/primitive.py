"""The base of every program part: declared priors and pure arithmetic, joined into a graph."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from pyro.nn import PyroModule
from torch import Tensor

from causal_ppl.frames.features import Names, quoted
from causal_ppl.frames.log import Inputs, contracted
from causal_ppl.models.printing import printed
from causal_ppl.models.priors import Params, Prior, under_priors, weights
from causal_ppl.models.terms import Call, Term, Terms

Values = Mapping["Primitive", Params]


class Positions(tuple[int, ...]):
    """Encoded columns by position, as opposed to a user's columns by name."""


@dataclass(frozen=True)
class View:
    """What a primitive needs in order to print: the fitted values, and the columns' names."""

    values: Values
    names: Names


def register(kind: Any, registry: dict[str, Any]) -> None:
    """Enter a class by its name, which marks those that users define."""
    own = kind.__module__.startswith("causal_ppl.")
    kind.key = kind.__name__ if own else f"user.{kind.__name__}"
    registry[kind.key] = kind


class Primitive(PyroModule):
    """One node of a program. It holds no fitted values, and is never changed once built.

    A subclass declares `priors` and `compute`. Its constructor takes operands by position and
    JSON-like settings by keyword, and passes both on to this one. Defining the class registers
    it, so that saved models that use it can be loaded.
    """

    registry: ClassVar[dict[str, type[Primitive]]] = {}
    key: ClassVar[str]
    cost: ClassVar[float] = 1.0  # minus the log prior of using it, in nats
    operands: tuple[Primitive, ...]
    settings: dict[str, Any]

    def __init_subclass__(cls) -> None:
        register(cls, Primitive.registry)

    def __init__(self, *operands: Primitive, **settings: Any) -> None:
        super().__init__()
        # The search builds thousands, and a module's own way to set attributes is slow.
        vars(self).update(operands=operands, settings=settings)

    def priors(self) -> dict[str, Prior]:
        return {}

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        """One value per row, from the operands' values. Must be pure, and must broadcast."""
        raise NotImplementedError

    def penalty(self, params: Params, inputs: Inputs) -> Tensor | None:
        """Residuals whose half sum of squares is added to the training loss."""
        return None

    def describe(self, view: View, scale: float) -> str:
        """The formula of `scale` times this node. Override it to print one of your own."""
        return str(printed(self.parts(view, scale), view.names))

    def parts(self, view: View, scale: float) -> Terms:
        """That formula as terms. By default a name, with a number if others share it."""
        alike = [node for node in view.values if type(node) is type(self)]
        name = type(self).__name__.lower() + (f"_{alike.index(self) + 1}" if alike[1:] else "")
        arguments = [piece for own in self.arguments(view) for piece in (", ", own)][1:]
        call = Call((f"{name}(", *arguments, ")"), "", id(self), self.reads_action)
        return (Term(scale, (), (call,)),)

    def arguments(self, view: View) -> list[str | Terms]:
        return [operand.expression(view, 1.0) for operand in self.operands]

    def expression(self, view: View, scale: float) -> Terms:
        """`parts`, or the text of a user's own `describe`."""
        if type(self).describe is Primitive.describe:
            return self.parts(view, scale)
        text = self.describe(view, scale)
        text = f"({text})" if self.reads_action or " + " in text or " - " in text else text
        return (Term(1.0, (), (Call((text,), "", id(self), self.reads_action),)),)

    @property
    def reads_action(self) -> bool:
        return any(operand.reads_action for operand in self.operands)

    def rebuilt(self, operands: tuple[Primitive, ...], **changes: Any) -> Self:
        return type(self)(*operands, **{**self.settings, **changes})

    def forward(self, inputs: Inputs, name: str = "") -> Tensor:
        """Sample the priors of this node and its operands with Pyro, then compute."""
        graph = Graph(self)
        return graph.sampled(lambda values: graph.compute(values, inputs), inputs.x, prefix=name)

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

    def arguments(self, view: View) -> list[str | Terms]:
        """The columns that it reads, those of the action first."""
        ordered = sorted(self.columns, key=lambda column: column >= 0)
        sources = dict.fromkeys(quoted(view.names[column].source) for column in ordered)
        shown = [*sources][:5] + [f"and {len(sources) - 5} more"] * (len(sources) > 5)
        return [*shown, *super().arguments(view)]


class Linear(Primitive):
    """A weighted sum of fixed features, which are therefore its own Jacobian."""

    def features(self, inputs: Inputs) -> Tensor:
        """Shape (features, ...)."""
        raise NotImplementedError

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        return contracted(params["weight"], self.features(inputs))


class Site(NamedTuple):
    """One block of parameters, and its place in the flat vector."""

    name: str
    node: Primitive
    key: str
    prior: Prior
    span: slice


@dataclass(frozen=True, eq=False)
class Graph:
    """The primitives under `root`, and the layout of their parameters in one flat vector.

    A node used twice shares its parameters.
    """

    root: Primitive

    @cached_property
    def nodes(self) -> tuple[Primitive, ...]:
        """Each node once, after its operands."""
        ordered: dict[Primitive, None] = {}

        def visit(node: Primitive) -> None:
            if node not in ordered:
                for operand in node.operands:
                    visit(operand)
                ordered[node] = None

        visit(self.root)
        return tuple(ordered)

    @cached_property
    def sites(self) -> tuple[Site, ...]:
        sites, start, seen = [], 0, Counter[str]()
        for node in self.nodes:
            kind = type(node).__name__.lower()
            for key, prior in node.priors().items():
                stop = start + math.prod(prior.shape)
                sites.append(
                    Site(f"{kind}_{seen[kind]}_{key}", node, key, prior, slice(start, stop))
                )
                start = stop
            seen[kind] += 1
        return tuple(sites)

    @cached_property
    def spans(self) -> dict[tuple[Primitive, str], slice]:
        return {(site.node, site.key): site.span for site in self.sites}

    @property
    def size(self) -> int:
        return self.sites[-1].span.stop if self.sites else 0

    def unpack(self, flat: Tensor) -> dict[Primitive, dict[str, Tensor]]:
        """Views of a flat vector by node; leading dimensions are kept."""
        values: dict[Primitive, dict[str, Tensor]] = {}
        sizes = [site.span.stop - site.span.start for site in self.sites]
        for site, block in zip(self.sites, flat.split_with_sizes(sizes, -1), strict=True):
            if len(site.prior.shape) != 1:
                block = block.reshape((*flat.shape[:-1], *site.prior.shape))
            values.setdefault(site.node, {})[site.key] = block
        return values

    def outputs(
        self, values: Values, inputs: Inputs, shifts: Mapping[Primitive, Tensor] | None = None
    ) -> dict[Primitive, Tensor]:
        """Each node's value. `shifts` are added to some, to differentiate in them."""
        results: dict[Primitive, Tensor] = {}
        for node in self.nodes:
            operands = (results[operand] for operand in node.operands)
            results[node] = node.compute(values.get(node, {}), inputs, *operands)
            if shifts and node in shifts:
                results[node] = results[node] + shifts[node]
        return results

    def compute(self, values: Values, inputs: Inputs) -> Tensor:
        value, rows = self.outputs(values, inputs)[self.root], inputs.x.shape[:-1]
        if value.shape == rows == inputs.action.shape[:-1]:
            return value
        return value.expand(np.broadcast_shapes(rows, inputs.action.shape[:-1]))

    def penalties(self, values: Values, inputs: Inputs) -> Tensor | None:
        parts = [node.penalty(values.get(node, {}), inputs) for node in self.nodes]
        present = [part for part in parts if part is not None]
        return torch.cat(present) if present else None

    def prior_precision(self) -> Tensor:
        precision = np.empty(self.size)
        for site in self.sites:
            precision[site.span] = site.prior.scale**-2
        return torch.from_numpy(precision)

    def sampled[T](
        self,
        function: Callable[[Values], T],
        like: Tensor,
        precision: Tensor | None = None,
        prefix: str = "",
    ) -> T:
        """`function` of parameters that are drawn as Pyro sites."""
        flat = (self.prior_precision() if precision is None else precision).rsqrt().to(like)
        priors = {s.name: weights(flat[s.span].reshape(s.prior.shape)) for s in self.sites}

        def by_node(drawn: Params) -> T:
            values: dict[Primitive, dict[str, Tensor]] = {}
            for site in self.sites:
                values.setdefault(site.node, {})[site.key] = drawn[site.name]
            return function(values)

        return under_priors(by_node, priors, prefix)
