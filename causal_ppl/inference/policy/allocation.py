"""Meeting a share and budgets: find shadow prices on a sample, then settle every row exactly."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from causal_ppl.frames.log import Log
from causal_ppl.inference.assignment.weights import effective_size
from causal_ppl.inference.policy import settlement
from causal_ppl.inference.policy.action_values import ActionSet, ActionValues
from causal_ppl.inference.policy.decision_rule import DecisionRule, Utilities
from causal_ppl.inference.policy.plans import Plan, Recipients, mean_of
from causal_ppl.inference.policy.shadow_prices import PriceSearch
from causal_ppl.runtime import warn

SAMPLE_CELLS, SAMPLE_ROWS = 2_000_000, 50_000
OBJECTIVE_STEPS = 8
SPENDING_BONUS = 100.0  # typical gains for a typical spend, where a budget must be used in full
PRICE_LADDER = (0.3, 1.0, 3.0)


@dataclass(frozen=True)
class Limits:
    """A cap on the share treated, and budgets as weights on the quantities, with amounts."""

    share: float | None
    weights: Tensor
    amounts: Tensor

    @classmethod
    def of(cls, decision: DecisionRule, share: Any, budget: Any) -> Limits:
        if share is not None and decision.value_model.treats_everyone:
            raise ValueError(
                "`share` needs an untreated baseline, and this log has none. Use `budget`, or "
                "refit with control=<dose>."
            )
        if share is not None and not (isinstance(share, Real) and 0 < float(share) <= 1):
            raise ValueError(f"`share` must lie in (0, 1], such as 0.2, not {share!r}.")
        limits = cls(None if share is None else float(share), *decision.goal.limits(budget))
        if not (
            decision.goal.objective.is_linear
            or limits.binds
            or decision.value_model.treats_everyone
        ):
            raise ValueError(
                f"The objective {decision.goal.objective!r} is not a sum over subjects, and is "
                "best on a handful of them. Give a `share` or a `budget`."
            )
        return limits

    @classmethod
    def unlimited(cls, decision: DecisionRule) -> Limits:
        return cls(None, *decision.goal.limits(None))

    @property
    def binds(self) -> bool:
        return self.share is not None or len(self.amounts) > 0

    def scaled(self, factor: float) -> Limits:
        return replace(self, amounts=self.amounts * factor)


@dataclass(frozen=True)
class Prices:
    """The objective's gradient, and net ones whose plans lie on every side of the limits."""

    gradient: Tensor
    nets: tuple[Tensor, ...]


@dataclass(frozen=True)
class Allocator:
    """Turns subjects into the one `Plan` that `recommend` and `evaluate` both use.

    Shares and budgets count each subject by its weight, scaled so that the mean weight is one.
    """

    decision: DecisionRule
    action_set: ActionSet
    limits: Limits
    bar: tqdm | None = None

    def plan(self, subjects: Log) -> tuple[Plan, Tensor]:
        """The plan, and the objective's gradient at it."""
        if not self.limits.binds and subjects.subject is None:
            gradient = self.decision.usual_gradient
            return self.plans_at(subjects, [gradient])[0], gradient
        order = Recipients.of(subjects).tie_order()
        subjects = subjects[order]
        prices = self.prices(self.sample(subjects), int(subjects.weight.count_nonzero()))
        plan = self.settle(self.plans_at(subjects, prices.nets), prices, subjects)
        return plan[order.argsort()], prices.gradient

    def sample(self, subjects: Log, share: float = 1.0) -> Log:
        """Of subjects in random order, as many as `share` of what pricing can afford."""
        actions = self.decision.value_model.actions(self.action_set)
        most = max(int(share * min(SAMPLE_CELLS / actions, SAMPLE_ROWS)), 1)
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
        step = (self.price_units(gradient)[:, None] * self.limits.weights).sum(0)
        return torch.stack([gradient - price * step for price in (0.0, *PRICE_LADDER)])

    def price_units(self, gradient: Tensor) -> Tensor:
        units = self.decision.units
        return (gradient * units).norm() / (self.limits.weights @ units)

    def _amounts(self, rows: int) -> Tensor:
        """The predicted spends that keep the budgets for this many subjects."""
        curves = [self.decision.calibration[int(row.argmax())] for row in self.limits.weights]
        pairs = zip(curves, self.limits.amounts.tolist(), strict=True)
        return self.limits.amounts.new_tensor([a / c.caution(a / max(rows, 1)) for c, a in pairs])

    def _charged(self, values: ActionValues) -> ActionValues:
        """No predicted saving pays for other rows, unless held-out rows showed that it is real."""
        for quantity in self.limits.weights.any(0).nonzero()[:, 0].tolist():
            values.effects[quantity].clamp_(min=self.decision.calibration[quantity].floor)
        return values

    def prices(self, sample: Log, rows: int) -> Prices:
        """Prices at which `rows` subjects like those of the sample meet the limits."""
        decision, gradient = self.decision, self.decision.usual_gradient
        linear = decision.goal.objective.is_linear
        if not len(sample) or not (len(self.limits.amounts) or (self.limits.binds and not linear)):
            return Prices(gradient, (gradient,))
        trials = self.trials(sample)
        allowance = self._amounts(rows).numpy() / rows
        effects, best = None, (-math.inf, gradient)
        for step in range(0 if linear else OBJECTIVE_STEPS):
            plan = trials.plan(trials.nets(gradient, [allowance])[-1])
            reached = mean_of(plan.taken, sample.weight).cpu()
            value = float(decision.goal.sign * decision.goal.value(reached))
            if value > best[0] and decision.goal.is_sound(reached):
                best = value, gradient
            effects = reached if effects is None else effects + (reached - effects) * 2 / (step + 2)
            gradient = decision.goal.gradient(effects) if effects[-1] > 0 else gradient
        # The sample's spend is only an estimate of the whole's, so the prices allow for that.
        slack = 6 * (max(1 - len(sample) / rows, 0) / effective_size(sample.weight)) ** 0.5
        sides = 2 * np.eye(len(allowance) + 1, len(allowance)) - 1
        return Prices(best[1], tuple(trials.nets(best[1], [*allowance * (1 + slack) ** sides])))

    def trials(self, sample: Log) -> PriceTrials:
        values = self.decision.value_model.action_values(sample, self.action_set, self.directions)
        values = self._charged(values)
        return PriceTrials(self, values, self.decision.utilities(values, self.action_set))

    @property
    def takes_all(self) -> bool:
        """An objective that is not a sum takes a lone budget in full, even at a negative price."""
        is_lone = self.limits.share is None and len(self.limits.amounts) == 1
        return is_lone and not self.decision.goal.objective.is_linear

    def spend(self, plan: Plan) -> Tensor:
        """Each row's predicted spend, shaped (rows, budgets)."""
        return (plan.taken + plan.level) @ self.limits.weights.to(plan.effects).T

    def within_share(self, plan: Plan, rows: Log | Recipients) -> Plan:
        """Ties go to the earlier row, so the rows must be in `tie_order`."""
        share, treat, subject = self.limits.share, plan.treat, rows.subject
        if (
            share is not None
            and not self.decision.goal.objective.is_linear
            and not len(self.limits.amounts)
        ):
            treat = plan.priority.isfinite()
        if share is None and subject is None:
            return plan
        order = plan.priority.where(treat, -torch.inf).argsort(descending=True, stable=True)
        ranked = treat[order]
        if subject is not None:
            ids = subject[order].unique(return_inverse=True)[1]
            place = torch.arange(len(ids), device=ids.device)
            ranked = ranked & (
                place.scatter_reduce(0, ids, place, "amin", include_self=False)[ids] == place
            )
        if share is not None:
            taken = (ranked * rows.weight[order]).cumsum(0)
            ranked = ranked & (taken <= share * rows.weight.sum() * (1 + 1e-12))
        return plan.treating(torch.empty_like(ranked).scatter_(0, order, ranked))

    def plans_at(self, subjects: Log, nets: Sequence[Tensor]) -> list[Plan]:
        """Each subject's action at each net gradient."""
        # Results go into tables made at the start: small tensors kept between the large passing
        # ones would fragment the heap, and multiply the peak memory.
        plans: list[Plan] = []
        done = 0
        for action_values in self.decision.value_model.value_chunks(
            subjects, self.action_set, self.directions
        ):
            utilities = self.decision.utilities(self._charged(action_values), self.action_set)
            parts = [
                self.decision.decide(action_values, self.action_set, *utilities(net))
                for net in nets
            ]
            plans = plans or [part.like(len(subjects)) for part in parts]
            for plan, part in zip(plans, parts, strict=True):
                plan.write(done, part)
            done += len(action_values.level)
            if self.bar is not None:
                self.bar.update(len(action_values.level))
        return plans

    def settle(self, plans: list[Plan], prices: Prices, rows: Log | Recipients) -> Plan:
        """The best mix of the plans at these prices that meets every limit."""
        plans = [self.within_share(plan, rows) for plan in plans]
        if not len(self.limits.amounts) or not len(plans[0]):
            return plans[0]
        decision, count = self.decision, int(rows.weight.count_nonzero())
        weight = rows.weight * count / rows.weight.sum().clamp(min=1e-300)
        # Charges pass through single precision, where 100 times 0.2 is a little over 20.
        room = self._amounts(count).numpy() * (1 + torch.finfo(torch.float32).eps)
        pairs = zip(plans, prices.nets, strict=True)
        value = torch.stack([decision.worth(*pair, prices.gradient) for pair in pairs], 1)
        use = torch.stack([self.spend(plan) for plan in plans], 1)
        if self.takes_all:
            value += SPENDING_BONUS * use[..., 0] / float(self.limits.weights[0] @ decision.units)
        if self.limits.share is not None:
            use = torch.cat([use, torch.stack([plan.treat for plan in plans], 1)[..., None]], 2)
            room = np.append(room, self.limits.share * count * (1 + 1e-12))
        unit = torch.arange(len(weight), device=weight.device)
        if rows.subject is not None:
            unit = rows.subject.unique(return_inverse=True)[1]
        values, uses = (
            part.new_zeros(int(unit.max()) + 1, *part.shape[1:])
            .index_add_(0, unit, part)
            .cpu()
            .numpy()
            for part in (value * weight[:, None], use * weight[:, None, None])
        )
        may_drop = not decision.value_model.treats_everyone
        chosen = torch.from_numpy(settlement.settle(values, uses, room, may_drop)).to(unit)[unit]
        plan = plans[-1].treating(torch.zeros_like(plans[0].treat))
        for place, own in enumerate(plans):
            plan = own.where(chosen == place, plan)
        spent = (weight @ self.spend(plan)).cpu().numpy()
        if not may_drop and (spent > room * (1 + 1e-9)).any():
            least = spent * self.limits.amounts.clamp(min=1e-300).numpy() / room.clip(1e-300)
            raise ValueError(
                "No plan meets the budget: everyone is treated, and the cheapest supported plan "
                f"is expected to total {', '.join(f'{t:,.4g}' for t in least)}. Raise the budget."
            )
        return plan


@dataclass(frozen=True)
class PriceTrials:
    """A sample of subjects, on which prices are tried."""

    allocator: Allocator
    values: ActionValues
    utilities: Utilities

    def plan(self, net: Tensor) -> Plan:
        own = self.allocator
        plan = own.decision.decide(self.values, own.action_set, *self.utilities(net))
        return own.within_share(plan, self.values.subjects)

    def spend(self, net: Tensor) -> np.ndarray:
        spend = self.allocator.spend(self.plan(net))
        return mean_of(spend, self.values.subjects.weight).cpu().numpy()

    def nets(self, gradient: Tensor, allowances: list[np.ndarray]) -> list[Tensor]:
        """Net gradients around those that meet each allowance per subject; the leanest last."""
        own = self.allocator
        if not len(own.limits.amounts):
            return [gradient]
        steps = own.limits.weights * own.price_units(gradient)[:, None]
        sizes = (own.limits.weights @ own.decision.units).numpy()
        searches, found = {}, {}
        for allowance in allowances:
            sign = -1 if own.takes_all and self.spend(gradient) <= allowance else 1

            def spend(prices: np.ndarray, sign: int = sign) -> np.ndarray:
                return sign * self.spend(gradient - sign * torch.from_numpy(prices) @ steps) / sizes

            if sign not in searches:
                searches[sign] = PriceSearch(spend, len(steps))
            for trial in searches[sign].around(sign * allowance / sizes):
                found[sign, trial] = sign * searches[sign].prices[trial]
        return [gradient - torch.from_numpy(p) @ steps for p in sorted(found.values(), key=sum)]


def flag_unsound(decision: DecisionRule, plan: Plan, weight: Tensor) -> None:
    if plan.treat.any() and not decision.goal.is_sound(mean_of(plan.taken, weight).cpu()):
        warn(
            f"Under this plan the objective {decision.goal.objective!r} has a denominator that is "
            "not positive, or multiplies two negative effects, so its value misleads. Restate it "
            "so that each factor is a benefit."
        )
