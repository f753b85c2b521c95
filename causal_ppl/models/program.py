"""A program: an immutable graph of primitives, and the layout of its parameters."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from causal_ppl.frames.log import Inputs
from causal_ppl.models.operators import Add, Hole, Multiply
from causal_ppl.models.primitive import Linear, Params, Primitive, Prior
from causal_ppl.models.readable import Treated
from causal_ppl.models.rules import Term, Terms

Values = Mapping[Primitive, Params]


class Site(NamedTuple):
    """One block of parameters, and its place in the flat vector."""

    name: str
    node: Primitive
    key: str
    prior: Prior
    span: slice


def addends(node: Primitive) -> Iterator[Primitive]:
    if isinstance(node, Add | Hole):
        for operand in node.operands:
            yield from addends(operand)
    else:
        yield node


def _linear_part(node: Primitive) -> tuple[Linear, bool] | None:
    """The `Linear` node that this is, and whether the treatment gates it."""
    if isinstance(node, Multiply) and isinstance(node.operands[0], Treated):
        inner = node.operands[1]
        return (inner, True) if isinstance(inner, Linear) else None
    return (node, False) if isinstance(node, Linear) else None


@dataclass(frozen=True, eq=False)
class Program:
    """The graph under `root`. A node used twice shares its parameters."""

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

    @property
    def size(self) -> int:
        return self.sites[-1].span.stop if self.sites else 0

    @cached_property
    def addends(self) -> tuple[Primitive, ...]:
        return tuple(addends(self.root))

    @cached_property
    def linear_parts(self) -> list[tuple[Linear, bool]]:
        return [part for node in self.addends if (part := _linear_part(node))]

    @cached_property
    def curved(self) -> "Program":
        """The addends that are not linear in their parameters."""
        return Program(Add(*(node for node in self.addends if not _linear_part(node))))

    @property
    def is_linear(self) -> bool:
        return not self.curved.sites

    @property
    def has_many_modes(self) -> bool:
        """Whether training depends on a random start."""
        return any(site.prior.jitter for site in self.sites)

    @property
    def holes(self) -> list[Hole]:
        return [node for node in self.nodes if isinstance(node, Hole)]

    @cached_property
    def terms(self) -> tuple[Term, ...]:
        return tuple(
            term for node in self.addends if isinstance(node, Terms) for term in node.terms
        )

    @cached_property
    def skeleton(self) -> "Program":
        """The program without its terms, and with each hole's network in the hole's place."""
        kept = Program(Add(*(node for node in self.addends if not isinstance(node, Terms))))
        return kept.rewritten(lambda node: node.operands[0] if isinstance(node, Hole) else node)

    def plus(self, *nodes: Primitive) -> "Program":
        return Program(Add(self.root, *nodes))

    def rewritten(self, change: Callable[[Primitive], Primitive]) -> "Program":
        """Apply `change` from the leaves up. Untouched nodes keep their identity."""
        new: dict[Primitive, Primitive] = {}
        for node in self.nodes:
            operands = tuple(new[operand] for operand in node.operands)
            new[node] = change(node if operands == node.operands else node.rebuilt(operands))
        return Program(new[self.root])

    def unpack(self, flat: Tensor) -> dict[Primitive, dict[str, Tensor]]:
        """Views of a flat vector by node; leading dimensions are kept."""
        values: dict[Primitive, dict[str, Tensor]] = {}
        for site in self.sites:
            block = flat[..., site.span].reshape((*flat.shape[:-1], *site.prior.shape))
            values.setdefault(site.node, {})[site.key] = block
        return values

    def compute(self, values: Values, inputs: Inputs) -> Tensor:
        results: dict[Primitive, Tensor] = {}
        for node in self.nodes:
            operands = (results[operand] for operand in node.operands)
            results[node] = node.compute(values.get(node, {}), inputs, *operands)
        rows = np.broadcast_shapes(inputs.x.shape[:-1], inputs.action.shape[:-1])
        return results[self.root].expand(rows)

    def penalties(self, values: Values, inputs: Inputs) -> Tensor | None:
        parts = [node.penalty(values.get(node, {}), inputs) for node in self.nodes]
        present = [part for part in parts if part is not None]
        return torch.cat(present) if present else None

    def prior_precision(self) -> Tensor:
        precision = torch.empty(self.size, dtype=torch.float64)
        for site in self.sites:
            precision[site.span] = site.prior.scale**-2
        return precision

    def sample(self, inputs: Inputs, precision: Tensor | None = None, prefix: str = "") -> Values:
        """Draw every parameter as a Pyro site."""
        scales = (self.prior_precision() if precision is None else precision).rsqrt().to(inputs.x)
        values: dict[Primitive, dict[str, Tensor]] = {}
        for site in self.sites:
            scale = scales[site.span].reshape(site.prior.shape)
            prior = dist.Normal(torch.zeros_like(scale), scale).to_event(scale.dim())
            values.setdefault(site.node, {})[site.key] = pyro.sample(prefix + site.name, prior)
        return values
