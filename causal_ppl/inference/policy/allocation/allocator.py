"""Meeting all limits at once: find the budgets' prices on a sample, then settle every row."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from causal_ppl.frames.log import Log
from causal_ppl.inference.assignment.weights import effective_size
from causal_ppl.inference.policy.action_values import ActionSet, ActionValues
from causal_ppl.inference.policy.allocation.alternatives import Alternatives
from causal_ppl.inference.policy.allocation.choice_problem import TEMPERATURES
from causal_ppl.inference.policy.allocation.ledger import Ledger
from causal_ppl.inference.policy.allocation.limits import Limits
from causal_ppl.inference.policy.allocation.shadow_prices import surrounding_nets
from causal_ppl.inference.policy.decision_rule import DecisionRule, Utilities
from causal_ppl.inference.policy.plans import Plan, Recipients, mean_of
from causal_ppl.runtime import warn

SAMPLE_CELLS, SAMPLE_ROWS = 2_000_000, 50_000
COUNTED_ROWS = 5_000  # where each trial must price stock and quotas too
OBJECTIVE_STEPS = 8
PRICE_LADDER = (0.3, 1.0, 3.0)
ROUGH = 0.05  # how far a sample's spend may be off when stock and quotas are only priced roughly


@dataclass(frozen=True)
class Prices:
    """The objective's gradient, and net ones whose plans lie on every side of the budgets."""

    gradient: Tensor
    nets: tuple[Tensor, ...]


@dataclass(frozen=True)
class Allocator:
    """Turns subjects into the one `Plan` that `recommend` and `evaluate` both use."""

    decision: DecisionRule
    action_set: ActionSet
    limits: Limits
    bar: tqdm | None = None

    @property
    def ledger(self) -> Ledger:
        return Ledger(self.decision, self.action_set, self.limits)

    def plan(self, subjects: Log) -> tuple[Plan, Tensor]:
        """The plan, and the objective's gradient at it."""
        if not self.limits.binds and subjects.subject is None:
            gradient = self.decision.usual_gradient
            return self.plans_at(subjects, [gradient])[0], gradient
        recipients = Recipients.of(subjects)
        order = recipients.tie_order()
        subjects = subjects[order]
        prices = self.prices(self.sample(subjects), int(subjects.weight.count_nonzero()))
        plan = self.ledger.settle(*self.proposed(subjects, prices), recipients[order])
        return plan[order.argsort()], prices.gradient

    def sample(self, subjects: Log, share: float = 1.0) -> Log:
        """Of subjects in random order, as many as `share` of what pricing can afford."""
        actions = self.decision.value_model.actions(self.action_set)
        rows = COUNTED_ROWS if self.limits.has_counts else SAMPLE_ROWS
        most = max(int(share * min(SAMPLE_CELLS / actions, rows)), 1)
        counted, ids = subjects.weight > 0, subjects.subject
        if ids is None:
            return subjects[counted.nonzero()[:most, 0]]
        step = math.ceil(int(counted.sum()) / most) or 1
        return subjects[counted & (ids % step == ids[counted][:1] % step)]

    @property
    def directions(self) -> Tensor:
        """Gradients by which to shortlist candidates: unpriced, and at several prices."""
        gradient = self.decision.usual_gradient
        if not len(self.limits.amounts):
            return gradient[None]
        step = self.price_steps(gradient).sum(0)
        return torch.stack([gradient - price * step for price in (0.0, *PRICE_LADDER)])

    def price_steps(self, gradient: Tensor) -> Tensor:
        """What a typical price on each budget takes off the gradient."""
        units, weights = self.decision.units, self.limits.weights
        return weights * ((gradient * units).norm() / (weights @ units))[:, None]

    def prices(self, sample: Log, rows: int) -> Prices:
        """Prices at which `rows` subjects like those of the sample meet the limits."""
        decision, gradient = self.decision, self.decision.usual_gradient
        linear = decision.goal.objective.is_linear
        if not len(sample) or not (len(self.limits.amounts) or (self.limits.binds and not linear)):
            return Prices(gradient, (gradient,))
        trials = replace(self, limits=self.limits.scaled(len(sample) / rows)).trials(sample)
        allowance = self.ledger.amounts(rows) / rows
        effects, best = None, (-math.inf, gradient)
        for step in range(0 if linear else OBJECTIVE_STEPS):
            reached = trials.effects(trials.nets(gradient, [allowance])[-1])
            value = float(decision.goal.sign * decision.goal.value(reached))
            if value > best[0] and decision.goal.is_sound(reached):
                best = value, gradient
            effects = reached if effects is None else effects + (reached - effects) * 2 / (step + 2)
            gradient = decision.goal.gradient(effects) if effects[-1] > 0 else gradient
        # The sample's spend is only an estimate of the whole's, so the prices allow for that.
        slack = 6 * (max(1 - len(sample) / rows, 0) / effective_size(sample.weight)) ** 0.5
        slack += ROUGH * self.limits.has_counts
        sides = 2 * np.eye(len(allowance) + 1, len(allowance)) - 1
        return Prices(best[1], tuple(trials.nets(best[1], [*allowance * (1 + slack) ** sides])))

    def trials(self, sample: Log) -> PriceTrials:
        values = self.decision.value_model.action_values(sample, self.action_set, self.directions)
        values = self.ledger.charged(values)
        return PriceTrials(self, values, self.decision.utilities(values, self.action_set))

    def valued(self, subjects: Log) -> Iterator[tuple[ActionValues, Utilities]]:
        """In chunks of rows."""
        model = self.decision.value_model
        for values in model.value_chunks(subjects, self.action_set, self.directions):
            yield values, self.decision.utilities(self.ledger.charged(values), self.action_set)
            if self.bar is not None:
                self.bar.update(len(values.level))

    def plans_at(self, subjects: Log, nets: Sequence[Tensor]) -> list[Plan]:
        """Each subject's action at each net gradient."""
        # Results go into tables made at the start: small tensors kept between the large passing
        # ones would fragment the heap, and multiply the peak memory.
        plans: list[Plan] = []
        done = 0
        for values, utilities in self.valued(subjects):
            parts = [self.decision.decide(values, self.action_set, *utilities(net)) for net in nets]
            plans = plans or [part.like(len(subjects)) for part in parts]
            for plan, part in zip(plans, parts, strict=True):
                plan.write(done, part)
            done += len(values.level)
        return plans

    def table(
        self, values: ActionValues, utilities: Utilities, prices: Prices
    ) -> tuple[Plan, Alternatives]:
        """The plan at the leanest prices, and each subject's best actions at any of them."""
        decision, tables = self.decision, []
        for net in prices.nets:
            sides = utilities(net)
            best = Alternatives.best(values, self.action_set, decision.priorities(*sides), sides[1])
            value = decision.utility_under(best.priority, best.effects, net, prices.gradient)
            is_open = best.value > (-math.inf if self.ledger.takes_losses else 0.0)
            tables.append(replace(best, value=value).only(is_open))
        table = Alternatives.side_by_side(tables, not decision.value_model.treats_everyone)
        return decision.decide(values, self.action_set, *sides), table

    def proposed(self, subjects: Log, prices: Prices) -> tuple[Plan, Alternatives | None]:
        """What settling needs. A share alone needs no alternatives."""
        if self.ledger.is_ranking:
            return self.plans_at(subjects, prices.nets)[0], None
        return self.offers(subjects, prices)

    def offers(self, subjects: Log, prices: Prices) -> tuple[Plan, Alternatives]:
        """`table` for any number of rows, with the alternatives in one list."""
        self.ledger.refuse_too_many(len(subjects))
        parts, done = list[Alternatives](), 0
        for values, utilities in self.valued(subjects):
            part, table = self.table(values, utilities, prices)
            if not parts:
                plan = part.like(len(subjects))
            plan.write(done, part)
            parts.append(table.listed(done))
            done += len(part)
        return plan, Alternatives.joined(parts)


@dataclass
class PriceTrials:
    """A sample of subjects, on which the budgets' prices are tried."""

    allocator: Allocator
    values: ActionValues
    utilities: Utilities
    count_prices: np.ndarray | None = None  # of the other limits, at the last trial

    def effects(self, net: Tensor) -> Tensor:
        """The mean effects of the best plan at these prices that meets the other limits."""
        own, subjects = self.allocator, self.values.subjects
        if not own.limits.has_counts:
            plan = own.decision.decide(self.values, own.action_set, *self.utilities(net))
            return mean_of(own.ledger.within_share(plan, subjects).taken, subjects.weight).cpu()
        plan, table = own.table(self.values, self.utilities, Prices(net, (net,)))
        problem, listed = own.ledger.problem(plan.level, table.listed(), subjects, budgets=False)
        temperatures = TEMPERATURES[self.count_prices is not None : 3]
        self.count_prices = problem.prices(self.count_prices, temperatures)
        chances = problem.chances(self.count_prices, temperatures[-1])[0]
        weight = subjects.weight[listed.row.long()].cpu() * torch.from_numpy(chances)
        return weight @ listed.effects.cpu().double() / subjects.weight.sum().cpu()

    def spend(self, net: Tensor) -> np.ndarray:
        level = mean_of(self.values.level, self.values.subjects.weight).cpu()
        return (self.allocator.limits.weights @ (self.effects(net) + level)).numpy()

    def nets(self, gradient: Tensor, allowances: list[np.ndarray]) -> list[Tensor]:
        """Net gradients around those that meet each allowance per subject; the leanest last."""
        own = self.allocator
        if not len(own.limits.amounts):
            return [gradient]
        sizes, steps = own.ledger.sizes, own.price_steps(gradient)
        scaled = [allowance / sizes for allowance in allowances]
        return surrounding_nets(
            lambda net: self.spend(net) / sizes, gradient, steps, scaled, own.ledger.takes_all
        )


def flag_unsound(decision: DecisionRule, plan: Plan, weight: Tensor) -> None:
    if plan.treat.any() and not decision.goal.is_sound(mean_of(plan.taken, weight).cpu()):
        warn(
            f"Under this plan the objective {decision.goal.objective!r} has a denominator that is "
            "not positive, or multiplies two negative effects, so its value misleads. Restate it "
            "so that each factor is a benefit."
        )
