"""Meeting a share and budgets: find shadow prices on a sample, then settle every row exactly."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from causal_ppl.frames.log import Log
from causal_ppl.inference.assignment.weights import effective_size
from causal_ppl.inference.policy.action_values import ActionSet, ActionValues
from causal_ppl.inference.policy.decision_rule import DecisionRule
from causal_ppl.inference.policy.plans import Plan, Recipients, mean_of
from causal_ppl.runtime import warn

SAMPLE_CELLS, SAMPLE_ROWS = 2_000_000, 50_000
BISECTIONS = 14
OBJECTIVE_STEPS = 8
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
    """The objective's gradient, and net ones at which the plan just overspends and just fits."""

    gradient: Tensor
    rich: Tensor
    lean: Tensor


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
            return self.bracket(subjects, Prices(gradient, gradient, gradient))[0], gradient
        order = Recipients.of(subjects).tie_order()
        subjects = subjects[order]
        prices = self.prices(self.sample(subjects), int(subjects.weight.count_nonzero()))
        plan = self.settle(*self.bracket(subjects, prices), prices, subjects)
        return plan[order.argsort()], prices.gradient

    def sample(self, subjects: Log, share: float = 1.0) -> Log:
        """Of subjects in random order, as many as `share` of what pricing can afford."""
        most = max(int(share * min(SAMPLE_CELLS / self.action_set.actions, SAMPLE_ROWS)), 1)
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
        step = (self._price_units(gradient)[:, None] * self.limits.weights).sum(0)
        return torch.stack([gradient - price * step for price in (0.0, *PRICE_LADDER)])

    def _price_units(self, gradient: Tensor) -> Tensor:
        units = self.decision.units
        return (gradient * units).norm() / (self.limits.weights @ units)

    def prices(self, sample: Log, rows: int) -> Prices:
        """Prices at which `rows` subjects like those of the sample meet the limits."""
        decision, gradient = self.decision, self.decision.usual_gradient
        linear = decision.goal.objective.is_linear
        if not len(sample) or not (len(self.limits.amounts) or (self.limits.binds and not linear)):
            return Prices(gradient, gradient, gradient)
        action_values = decision.value_model.action_values(sample, self.action_set, self.directions)
        # The sample's spend is only an estimate of the whole's, so the bracket allows for that.
        slack = 6 * (max(1 - len(sample) / rows, 0) / effective_size(sample.weight)) ** 0.5
        allowance = self.limits.amounts / rows
        effects, best = None, (-math.inf, gradient)
        for step in range(0 if linear else OBJECTIVE_STEPS):
            plan = self._capped(
                action_values, self._net_gradient(action_values, gradient, allowance, lean=True)
            )
            reached = mean_of(plan.taken, sample.weight).cpu()
            value = float(decision.goal.sign * decision.goal.value(reached))
            if value > best[0] and decision.goal.is_sound(reached):
                best = value, gradient
            effects = reached if effects is None else effects + (reached - effects) * 2 / (step + 2)
            gradient = decision.goal.gradient(effects) if effects[-1] > 0 else gradient
        gradient = best[1]
        rich = self._net_gradient(action_values, gradient, allowance * (1 + slack), lean=False)
        return Prices(
            gradient,
            rich,
            self._net_gradient(action_values, gradient, allowance / (1 + slack), lean=True),
        )

    def _net_gradient(
        self, action_values: ActionValues, gradient: Tensor, allowance: Tensor, lean: bool
    ) -> Tensor:
        """Bisect each budget's price in turn, on an angle so that the range is unbounded."""
        weights = self.limits.weights * self._price_units(gradient)[:, None]
        angles = torch.zeros_like(allowance)

        def fits(budget: int, angle: float) -> bool:
            angles[budget] = angle
            plan = self._capped(action_values, gradient - angles.tan() @ weights)
            spend = mean_of(self._spend(plan), action_values.subjects.weight)
            return bool(spend[budget] <= allowance[budget])

        # An objective that is not a sum takes its budget in full, even at a negative price.
        takes_all = not self.decision.goal.objective.is_linear and self.limits.share is None
        for budget in list(range(len(allowance))) * (1 if len(allowance) == 1 else 3):
            low, high = (-1.57 if takes_all and len(allowance) == 1 else 0.0), 1.5707
            if fits(budget, low):
                continue
            for _ in range(BISECTIONS):
                middle = (low + high) / 2
                low, high = (low, middle) if fits(budget, middle) else (middle, high)
            angles[budget] = high if lean else low
        return gradient - angles.tan() @ weights

    def _spend(self, plan: Plan) -> Tensor:
        """Each row's calibrated spend, shaped (rows, budgets)."""
        spend = plan.taken * self.decision.calibration.to(plan.effects) + plan.level
        return spend @ self.limits.weights.to(spend).T

    def _capped(self, action_values: ActionValues, gradient: Tensor) -> Plan:
        plan = self.decision.decide(action_values, self.action_set, gradient)
        return self._within_share(plan, action_values.subjects, fill=True)

    def _within_share(self, plan: Plan, rows: Log | Recipients, fill: bool) -> Plan:
        """Ties go to the earlier row, so the rows must be in `tie_order`."""
        share, treat, subject = self.limits.share, plan.treat, rows.subject
        if (
            fill
            and share is not None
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

    def bracket(self, subjects: Log, prices: Prices) -> tuple[Plan, Plan]:
        """Each subject's action at the lower and at the higher prices."""
        gradients = [prices.rich] if prices.rich.equal(prices.lean) else [prices.rich, prices.lean]
        # Results go into tables made at the start: small tensors kept between the large passing
        # ones would fragment the heap, and multiply the peak memory.
        plans: list[Plan] = []
        done = 0
        for action_values in self.decision.value_model.value_chunks(
            subjects, self.action_set, self.directions
        ):
            parts = [
                self.decision.decide(action_values, self.action_set, gradient)
                for gradient in gradients
            ]
            plans = plans or [part.like(len(subjects)) for part in parts]
            for plan, part in zip(plans, parts, strict=True):
                plan.write(done, part)
            done += len(action_values.level)
            if self.bar is not None:
                self.bar.update(len(action_values.level))
        return plans[0], plans[-1]

    def settle(self, rich: Plan, lean: Plan, prices: Prices, rows: Log | Recipients) -> Plan:
        """Move rows from the lean plan to the rich one, best value for money first."""
        rich, lean = (self._within_share(plan, rows, fill=True) for plan in (rich, lean))
        if not len(self.limits.amounts) or not len(rich):
            return rich
        weight = rows.weight * rows.weight.count_nonzero() / rows.weight.sum().clamp(min=1e-300)
        # Charges pass through single precision, where 100 times 0.2 is a little over 20.
        amounts = self.limits.amounts.to(rich.effects) * (1 + torch.finfo(torch.float32).eps)
        if (weight @ self._spend(lean) > amounts).any():
            if self.decision.value_model.treats_everyone:
                least = ", ".join(f"{total:,.4g}" for total in weight @ self._spend(lean))
                raise ValueError(
                    f"No plan meets the budget: everyone is treated, and the cheapest supported "
                    f"plan is expected to total {least}. Raise the budget."
                )
            rich, lean = lean, lean.treating(torch.zeros_like(lean.treat))
        extra = self._spend(rich) - self._spend(lean)
        price = (extra / (self.limits.weights @ self.decision.units).to(extra)).sum(1)
        gain = (rich.taken - lean.taken) @ prices.gradient.to(extra)
        if not self.decision.reads_gains:
            gain = rich.priority.clamp(min=0)
        order = (gain / price).where(price > 0, torch.inf).argsort(descending=True, stable=True)
        spent = weight @ self._spend(lean) + (weight[:, None] * extra)[order].cumsum(0)
        fits = (spent <= amounts).all(1)
        moved = torch.zeros_like(rich.treat)
        moved[order[: int(fits.nonzero().max()) + 1 if fits.any() else 0]] = True
        return self._within_share(rich.where(moved, lean), rows, fill=False)


def flag_unsound(decision: DecisionRule, plan: Plan, weight: Tensor) -> None:
    if plan.treat.any() and not decision.goal.is_sound(mean_of(plan.taken, weight).cpu()):
        warn(
            f"Under this plan the objective {decision.goal.objective!r} has a denominator that is "
            "not positive, or multiplies two negative effects, so its value misleads. Restate it "
            "so that each factor is a benefit."
        )
