"""Hierarchical intercepts: a value for each level of a grouping, or each cell of several."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from causal_ppl.frames.log import Inputs
from causal_ppl.models.primitive import Graph, Primitive, View
from causal_ppl.models.priors import Params
from causal_ppl.models.terms import Call, Term, Terms


def cell_of[T: (np.ndarray, Tensor)](codes: Sequence[T], sizes: Sequence[int]) -> T:
    """One code for each combination. It is 0, for unknown, if any part is."""
    cell = codes[0]
    for code, size in zip(codes[1:], sizes[1:], strict=True):
        cell = (cell * size + code) * ((cell > 0) & (code > 0))
    return cell


class Levels(Primitive):
    """A table of intercepts with Normal posteriors, which are fitted before the other weights.

    Args:
        name: What the levels are of.
        places: Where each grouping's codes are, counted from the end of `inputs.x`.
        sizes: How many codes each has.
        mean: Each cell's posterior mean; zero for one that was not seen.
        variance: Its posterior variance; the prior's for one that was not seen.
        spread: The standard deviation of the means over the fitted rows.
        leverage: The degrees of freedom that the table used, for each fitted row.
    """

    cost = 0.0

    def cells(self, inputs: Inputs) -> Tensor:
        codes = [inputs.x[..., place].long() for place in self.settings["places"]]
        sizes = self.settings["sizes"]
        return cell_of([own * (own < size) for own, size in zip(codes, sizes, strict=True)], sizes)

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        return self.settings["mean"].to(inputs.x)[self.cells(inputs)]

    def parts(self, view: View, scale: float) -> Terms:
        call = Call((f"a value for each {self.settings['name']}",), "levels", id(self))
        return (Term(scale * self.settings["spread"], (), (call,)),)


def levels_in(node: Primitive) -> list[Levels]:
    return [part for part in Graph(node).nodes if isinstance(part, Levels)]
