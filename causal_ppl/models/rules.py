"""Rules on named columns: sums of products of thresholds, hinges and category tests."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import zip_longest
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from causal_ppl.frames.log import Inputs
from causal_ppl.models.factors import ABOVE, BELOW, FALL, LINE, RISE, Factor, Rule
from causal_ppl.models.primitive import Linear, View
from causal_ppl.models.priors import Params, Prior
from causal_ppl.models.terms import Term, Terms

USUAL_SCALE = 0.5  # of a rule's weight, in standard units
# From `x - knot` to each kind of factor.
_IN_PLACE: dict[int, Callable[[Tensor], Tensor]] = {
    LINE: lambda offset: offset,
    RISE: lambda offset: offset.clamp_(min=0),
    FALL: lambda offset: offset.neg_().clamp_(min=0),
    ABOVE: lambda offset: offset.gt_(0),
    BELOW: lambda offset: offset.le_(0),
}


class _Products:
    """The products of each rule's factors on one table, evaluating a shared factor once."""

    def __init__(self, rules: Sequence[Sequence[Factor]]) -> None:
        factors = sorted({factor for rule in rules for factor in rule}, key=itemgetter(1, 0, 2))
        self.size, self.is_constant = len(rules), not factors
        if self.is_constant:
            return
        factors.append(factors[0]._replace(kind=BELOW, knot=math.inf))  # pads the short rules
        place = {factor: position for position, factor in enumerate(factors)}
        columns, kinds, knots = np.array(factors).T
        columns = np.maximum(columns, -1 - columns).astype(int)
        self.used, self.columns = map(torch.from_numpy, np.unique(columns, return_inverse=True))
        self.knots = torch.from_numpy(knots[:, None].copy())
        ends = kinds.searchsorted(np.arange(BELOW + 2)).tolist()
        self.kinds = {kind: slice(*ends[kind : kind + 2]) for kind in map(int, set(kinds))}
        slots = zip_longest(*([place[f] for f in rule] for rule in rules), fillvalue=len(place) - 1)
        self.slots = [torch.from_numpy(np.array(slot)) for slot in slots]

    def __call__(self, table: Tensor) -> Tensor:
        shape, device = table.shape[:-1], table.device
        if self.is_constant:
            return table.new_ones(()).expand(self.size, *shape)
        source = table.reshape(-1, table.shape[-1]).T[self.used.to(device)].contiguous()
        values = source.index_select(0, self.columns.to(device)).sub_(self.knots.to(table))
        for kind, span in self.kinds.items():
            _IN_PLACE[kind](values[span])
        product = values.index_select(0, self.slots[0].to(device))
        for slot in self.slots[1:]:
            product *= values.index_select(0, slot.to(device))
        return product.reshape(self.size, *shape)


class Rules(Linear):
    """A weighted sum of rules, each a product of factors. Their cost is set by the search."""

    cost = 0.0

    def __init__(self, *, rules: Sequence[Rule], scale: float = USUAL_SCALE) -> None:
        super().__init__(rules=tuple(rules), scale=scale)

    @property
    def rules(self) -> tuple[Rule, ...]:
        return self.settings["rules"]

    @cached_property
    def on_subject(self) -> _Products:
        return _Products([[f for f in rule if f.column >= 0] for rule in self.rules])

    @cached_property
    def on_action(self) -> _Products:
        return _Products([[f for f in rule if f.column < 0] for rule in self.rules])

    def priors(self) -> dict[str, Prior]:
        return {"weight": Prior((len(self.rules),), self.settings["scale"])}

    def features(self, inputs: Inputs) -> Tensor:
        subject = self.on_subject(inputs.x)
        return subject * self.on_action(inputs.action) if self.reads_action else subject

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        if inputs.x.shape[:-1] == inputs.action.shape[:-1] or not self.reads_action:
            return super().compute(params, inputs)
        # Subjects crossed with actions: one matrix product instead of a table per rule.
        acted = inputs.of_actions(lambda own: self.on_action(own).movedim(0, -1) * params["weight"])
        return torch.einsum("k...,...k->...", self.on_subject(inputs.x), acted)

    @property
    def reads_action(self) -> bool:
        return not self.on_action.is_constant

    def parts(self, view: View, scale: float) -> Terms:
        weights = view.values[self]["weight"].tolist()
        return tuple(Term(scale * w, rule) for rule, w in zip(self.rules, weights, strict=True))
