"""Gibbs sampling of which rules are in, by sweeping one Gram matrix."""

import numpy as np
import torch
from torch import Tensor

from causal_ppl.inference.search.rule_prior import RulePrior
from causal_ppl.runtime import note

EMPTY_SLOTS, MAX_RULES = 12, 100  # the most rules that one sweep adds, and that a program has


def marginalise(factor: Tensor, vector: Tensor, kept: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Integrate the first `kept` weights out of `exp(vector·w - w·A·w / 2)`, given A's factor.

    Returns the matrix and vector of the rest, and the first weights' conditional mean as
    `base - response @ rest`.
    """
    first, cross, rest = factor[:kept, :kept], factor[kept:, :kept], factor[kept:, kept:]
    whitened = torch.linalg.solve_triangular(first, vector[:kept, None], upper=False)
    solved = torch.linalg.solve_triangular(first.T, torch.cat([whitened, cross.T], 1), upper=True)
    return rest @ rest.T, vector[kept:] - cross @ whitened[:, 0], solved[:, 0], solved[:, 1:]


class RuleSampler:
    """The marginal likelihood of every single addition to, or removal from, a set of rules."""

    def __init__(
        self,
        matrix: Tensor,
        vector: Tensor,
        precision: np.ndarray,
        prior: RulePrior,
        cost_scale: float,
    ) -> None:
        self.matrix, self.vector = matrix.cpu().clone(), vector.cpu().numpy().copy()
        self.table = self.matrix.numpy()
        self.precision, self.prior, self.cost_scale = precision, prior, cost_scale
        self.surcharge = np.zeros(len(precision))
        self.active = np.zeros(len(precision), dtype=bool)

    @property
    def members(self) -> list[int]:
        return np.flatnonzero(self.active).tolist()

    def toggle(self, rule: int) -> None:
        row, sign = self.table[rule].copy(), -1 if self.active[rule] else 1
        pivot, value = row[rule], self.vector[rule]
        self.matrix.addr_(torch.from_numpy(row), torch.from_numpy(row), alpha=-1 / pivot)
        self.vector -= row * (value / pivot)
        self.table[rule] = self.table[:, rule] = sign * row / pivot
        self.table[rule, rule], self.vector[rule] = -1 / pivot, sign * value / pivot
        self.active[rule] = sign > 0
        self.prior.count(rule, sign)

    def _odds(self, without: int | None) -> np.ndarray:
        """The log posterior odds of adding each rule, once `without` is taken out."""
        diagonal, vector = self.table.diagonal(), self.vector
        if without is None:
            costs = self.prior.costs()
        else:
            row, pivot = self.table[without], diagonal[without]
            value = vector[without] / pivot
            diagonal, vector = diagonal - row * row / pivot, vector - row * value
            diagonal[without], vector[without] = -1 / pivot, -value
            self.prior.count(without, -1)
            costs = self.prior.costs()
            self.prior.count(without, 1)
        diagonal = np.maximum(diagonal, self.precision)
        odds = (vector * vector / diagonal - np.log(diagonal / self.precision)) / 2
        odds -= self.cost_scale * costs + self.surcharge
        own = odds[without] if without is not None else None
        odds[self.active] = -np.inf
        if without is not None:
            odds[without] = own
        return odds

    def run(self, rng: np.random.Generator, greedy: bool) -> None:
        """Redraw each slot, which holds one rule or none, given all the others."""
        slots: list[int | None] = [*self.members]
        slots += [None] * min(EMPTY_SLOTS, MAX_RULES - len(slots))
        # Mirror-image rules can tie exactly, and rounding error must not be what parts them.
        nudge = 1e-2 * rng.random(len(self.active))
        for slot in rng.permutation(len(slots)):
            old = slots[slot]
            odds = self._odds(old) + nudge
            if greedy:
                new = int(odds.argmax()) if odds.max() > 0 else None
            else:
                empty = np.log(slots.count(None) + (old is not None))
                top = max(odds.max(), empty)
                chances = np.exp(odds - top).cumsum()
                drawn = int(
                    chances.searchsorted(rng.random() * (chances[-1] + np.exp(empty - top)))
                )
                new = drawn if drawn < len(odds) else None
            if new != old:
                for rule in (old, new):
                    if rule is not None:
                        self.toggle(rule)
                slots[slot] = new
        if len(self.members) >= MAX_RULES:
            note(f"A program reached the cap of {MAX_RULES} rules, so it may miss finer structure.")
