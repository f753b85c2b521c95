"""Shadow prices that are fixed in advance, so that each subject can be decided alone."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

from causal_ppl.frames.log import Log
from causal_ppl.inference.policy.action_values import ActionValues
from causal_ppl.inference.policy.allocation.allocator import Allocator, Prices
from causal_ppl.inference.policy.allocation.alternatives import Alternatives
from causal_ppl.inference.policy.allocation.choice_problem import RADIUS, TEMPERATURES
from causal_ppl.inference.policy.allocation.ledger import best_of_each
from causal_ppl.inference.policy.decision_rule import DecisionRule, Utilities
from causal_ppl.inference.policy.plans import Plan, Recipients

NEAR = RADIUS * TEMPERATURES[-1]  # further than this behind the best, an action has no chance
MOST_ALTERNATIVES = 10_000_000  # past which the rows so far serve as a sample


@dataclass(frozen=True)
class PostedPrices:
    """Each action is worth its utility less its use of each limit at these prices."""

    gradient: Tensor
    net: Tensor  # what a user's factors take to be the prices in force
    prices: Tensor  # in typical gains, for the `Ledger`'s unit of each limit
    has_twins: bool = False  # whether equal subjects were tied, so that covariates cannot part them

    @classmethod
    def of(cls, allocator: Allocator, subjects: Log) -> PostedPrices:
        subjects = subjects[Recipients.of(subjects).tie_order()]
        if subjects.subject is not None:  # so that a sample keeps each subject's rows together
            subjects = subjects[subjects.subject.argsort(stable=True)]
        if allocator.limits.has_minimums or allocator.decision.value_model.treats_everyone:
            allocator.plan(subjects)  # refuses limits that cannot be met
        nets = allocator.prices(allocator.sample(subjects), int(subjects.weight.count_nonzero()))
        free = cls(nets.gradient, nets.nets[-1], torch.zeros(0, dtype=torch.float64))
        parts, levels, done = list[Alternatives](), [], 0
        for values, utilities in allocator.valued(subjects):
            parts.append(free._contenders(allocator, values, utilities, nets).listed(done))
            levels.append(values.level)
            done += len(values.level)
            if sum(len(part.row) for part in parts) > MOST_ALTERNATIVES:
                break
        ledger = replace(allocator.ledger, limits=allocator.limits.scaled(done / len(subjects)))
        rows = Recipients.of(subjects[:done])
        problem, listed = ledger.problem(torch.cat(levels), Alternatives.joined(parts), rows)
        prices = problem.prices()
        chances = problem.chances(prices, TEMPERATURES[-1])[0]
        # Only a tie between actions that use the limits differently can upset them.
        usual = problem.drawn(prices, np.full(len(problem.weight), 0.5))[problem.unit]
        differs = abs(problem.use - problem.use[usual]) @ (prices > 0) > 0
        tied = rows.profile.cpu()[listed.row.cpu()[differs & (chances > 1e-4)].unique()]
        posted = torch.from_numpy(prices - ledger.bonus())
        return replace(free, prices=posted, has_twins=len(tied.unique()) < len(tied))

    def _utility(self, allocator: Allocator, values: ActionValues, sides: tuple) -> Tensor:
        """With no prices, or -inf; shaped (rows, options, doses)."""
        decision, effects = allocator.decision, values.effects.movedim(0, -1)
        utility = decision.utility_under(
            decision.priorities(*sides), effects, self.net, self.gradient
        )
        return utility.masked_fill(~values.allowed, -torch.inf)

    def _contenders(
        self, allocator: Allocator, values: ActionValues, utilities: Utilities, nets: Prices
    ) -> Alternatives:
        """The actions that have a chance at some prices near those of the sample."""
        decision, utility = (
            allocator.decision,
            self._utility(allocator, values, utilities(self.net)),
        )
        is_near = torch.zeros_like(values.allowed)
        for net in nets.nets:
            charge = (
                decision.per_unit(self.gradient) - net / (self.gradient * decision.units).norm()
            )
            net_value = utility - torch.tensordot(charge.to(utility), values.effects, 1)
            dims = (1, 2) if allocator.action_set.stock is None else (2,)
            is_near = is_near | (net_value >= net_value.amax(dims, keepdim=True) - NEAR)
        table = Alternatives.every(values, utility.masked_fill(~is_near, -torch.inf))
        return Alternatives.side_by_side([table], not decision.value_model.treats_everyone)

    def net_value(self, allocator: Allocator, values: ActionValues, sides: tuple) -> Tensor:
        """Of each action net of the prices, from the utilities at `net`; shaped (rows, actions)."""
        limits, net_value = allocator.limits, self._utility(allocator, values, sides)
        budgets, share, stock, *quotas = limits.parted(self.prices)
        charge = budgets / torch.from_numpy(allocator.ledger.sizes) @ limits.weights
        charge[-1] += share.sum()
        net_value = net_value - values.effects.movedim(0, -1) @ charge.to(net_value)
        if (place := allocator.action_set.stock) is not None:
            net_value = (
                net_value - pad(stock, (0, 1))[place].to(net_value)[values.option][..., None]
            )
        for k, (quota, prices) in enumerate(zip(limits.quotas, quotas, strict=True)):
            groups = values.subjects.groups
            assert groups is not None
            net_value = (
                net_value - pad(quota.sign * prices, (0, 1)).to(net_value)[groups[:, k, None, None]]
            )
        return net_value.flatten(1)

    def lots(self, x: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """A number in [0, 1) from each row's covariates and, where twins were tied, its label."""
        odd = np.arange(1, 2 * x.shape[1], 2, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        marks = (x + np.float32(0)).view(np.uint32) @ odd + labels * np.uint64(self.has_twins)
        return pd.util.hash_array(marks) / 2.0**64

    def plan(self, allocator: Allocator, subjects: Log, labels: np.ndarray) -> Plan:
        parts, odds, done, decision = [], [], 0, allocator.decision
        lots = self.lots(subjects.x.cpu().numpy(), labels)
        for values, utilities in allocator.valued(subjects):
            net_value = self.net_value(allocator, values, utilities(self.net))
            rows, done = slice(done, done + len(net_value)), done + len(net_value)
            place, treat = drawn(net_value.cpu().numpy(), lots[rows], decision)
            best = torch.from_numpy(place).to(net_value.device)
            plan = decision.taking(
                values, allocator.action_set, best, net_value.view_as(values.allowed)
            )
            parts.append(plan.treating(torch.from_numpy(treat).to(net_value.device)))
            odds.append((net_value / TEMPERATURES[-1]).logsumexp(1))
        plan = Plan.joined(parts)
        if subjects.subject is None:
            return plan
        # Gumbel noise makes one draw among all of a subject's rows, and no treatment.
        own = pd.util.hash_array(subjects.subject.cpu().numpy()) / 2.0**64
        row, nothing = (plan.priority.new_tensor(-np.log(-np.log(lot))) for lot in (lots, own))
        rank = torch.cat(odds) + row
        wanted = plan.treat if decision.value_model.treats_everyone else rank > nothing
        return plan.treating(best_of_each(subjects.subject, rank, wanted))


def drawn(
    net_value: np.ndarray, lots: np.ndarray, decision: DecisionRule
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's action and whether it is treated, with ties settled as the prices assumed."""
    nothing = -1e30 if decision.value_model.treats_everyone else 0.0
    best = net_value.max(1, keepdims=True).clip(nothing)
    odds = np.exp(((net_value - best) / TEMPERATURES[-1]).clip(-50)).cumsum(1, dtype=float)
    total = odds[:, -1] + np.exp(
        ((nothing - best[:, 0].astype(float)) / TEMPERATURES[-1]).clip(-50)
    )
    place = (odds < (lots.clip(1e-6, 1 - 1e-6) * total)[:, None]).sum(1)
    treat = place < net_value.shape[1]
    return np.where(treat, place, net_value.argmax(1)), treat
