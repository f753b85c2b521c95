"""Meeting a share and budgets: find shadow prices on a sample, then settle every row exactly."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from causal_ppl.frames.log import Log
from causal_ppl.inference.policy.action_values import Menu, Offer
from causal_ppl.inference.policy.decision_rule import Decider, Plan
from causal_ppl.runtime import warn

SAMPLE_CELLS = 2_000_000
BISECTIONS = 14
OBJECTIVE_STEPS = 8
PRICE_LADDER = (0.3, 1.0, 3.0)


@dataclass(frozen=True)
class Limits:
    """A cap on the share treated, and budgets as weights on the totals with their amounts."""

    share: float | None
    weights: Tensor
    amounts: Tensor

    @classmethod
    def of(cls, decider: Decider, share: Any, budget: Any) -> "Limits":
        if share is not None and decider.forecaster.treats_everyone:
            raise ValueError(
                "`share` needs an untreated baseline, and this log has none. Use `budget`, or "
                "refit with control=<dose>."
            )
        if share is not None and not (isinstance(share, Real) and 0 < float(share) <= 1):
            raise ValueError(f"`share` must lie in (0, 1], such as 0.2, not {share!r}.")
        limits = cls(None if share is None else float(share), *decider.goal.limits(budget))
        if not (
            decider.goal.objective.is_linear or limits.binds or decider.forecaster.treats_everyone
        ):
            raise ValueError(
                f"The objective {decider.goal.objective!r} is not a sum over subjects, and is "
                "best on a handful of them. Give a `share` or a `budget`."
            )
        return limits

    @classmethod
    def unlimited(cls, decider: Decider) -> "Limits":
        return cls(None, *decider.goal.limits(None))

    @property
    def binds(self) -> bool:
        return self.share is not None or len(self.amounts) > 0

    def scaled(self, factor: float) -> "Limits":
        return replace(self, amounts=self.amounts * factor)


@dataclass(frozen=True)
class Prices:
    """The objective's gradient, and net worths at which the plan just overspends and just fits."""

    worth: Tensor
    rich: Tensor
    lean: Tensor


@dataclass(frozen=True)
class Allocator:
    """Turns subjects into the one `Plan` that `recommend` and `evaluate` both use."""

    decider: Decider
    offer: Offer
    limits: Limits
    bar: tqdm | None = None

    def plan(self, subjects: Log) -> tuple[Plan, Tensor]:
        """The plan, and the worth of each total in the objective."""
        prices = self.prices(self.sample(subjects), len(subjects))
        return self.settle(
            *self.bracket(subjects, prices), prices, subjects.known.get("subject")
        ), prices.worth

    def sample(self, subjects: Log, share: float = 1.0) -> Log:
        """Evenly spaced subjects, as many as `share` of what pricing can afford."""
        step = (
            math.ceil(
                len(subjects) / max(share * min(SAMPLE_CELLS / self.offer.actions, 50_000), 1)
            )
            or 1
        )
        ids = subjects.known.get("subject")
        return subjects[::step] if ids is None else subjects[ids % step == ids[:1] % step]

    @property
    def directions(self) -> Tensor:
        """Worths by which to shortlist candidates: unpriced, and at several prices."""
        worth = self.decider.usual_worth
        if not len(self.limits.amounts):
            return worth[None]
        step = (self._price_units(worth)[:, None] * self.limits.weights).sum(0)
        return torch.stack([worth - price * step for price in (0.0, *PRICE_LADDER)])

    def _price_units(self, worth: Tensor) -> Tensor:
        units = self.decider.units
        return (worth * units).norm() / (self.limits.weights @ units)

    def prices(self, sample: Log, rows: int) -> Prices:
        """Prices at which `rows` subjects like those of the sample meet the limits."""
        decider, worth = self.decider, self.decider.usual_worth
        linear = decider.goal.objective.is_linear
        if not len(sample) or not (len(self.limits.amounts) or (self.limits.binds and not linear)):
            return Prices(worth, worth, worth)
        menu = decider.forecaster.menu(sample, self.offer, self.directions)
        # The sample's spend is only an estimate of the whole's, so the bracket allows for that.
        slack = 6 * (1 / len(sample) - 1 / rows) ** 0.5
        allowance = self.limits.amounts / rows
        totals, best = None, (-math.inf, worth)
        for step in range(0 if linear else OBJECTIVE_STEPS):
            plan = self._capped(menu, self._net_worth(menu, worth, allowance, lean=True))
            reached = plan.taken.mean(0).cpu()
            value = float(decider.goal.sign * decider.goal.value(reached))
            if value > best[0] and decider.goal.is_sound(reached):
                best = value, worth
            totals = reached if totals is None else totals + (reached - totals) * 2 / (step + 2)
            worth = decider.goal.direction(totals) if totals[-1] > 0 else worth
        worth = best[1]
        rich = self._net_worth(menu, worth, allowance * (1 + slack), lean=False)
        return Prices(worth, rich, self._net_worth(menu, worth, allowance / (1 + slack), lean=True))

    def _net_worth(self, menu: Menu, worth: Tensor, allowance: Tensor, lean: bool) -> Tensor:
        """Bisect each budget's price in turn, on an angle so that the range is unbounded."""
        weights = self.limits.weights * self._price_units(worth)[:, None]
        angles = torch.zeros_like(allowance)

        def fits(budget: int, angle: float) -> bool:
            angles[budget] = angle
            spend = self._spend(self._capped(menu, worth - angles.tan() @ weights)).mean(0)
            return bool(spend[budget] <= allowance[budget])

        # An objective that is not a sum takes its budget in full, even at a negative price.
        takes_all = not self.decider.goal.objective.is_linear and self.limits.share is None
        for budget in list(range(len(allowance))) * (1 if len(allowance) == 1 else 3):
            low, high = (-1.57 if takes_all and len(allowance) == 1 else 0.0), 1.5707
            if fits(budget, low):
                continue
            for _ in range(BISECTIONS):
                middle = (low + high) / 2
                low, high = (low, middle) if fits(budget, middle) else (middle, high)
            angles[budget] = high if lean else low
        return worth - angles.tan() @ weights

    def _spend(self, plan: Plan) -> Tensor:
        """Each row's calibrated spend, shaped (rows, budgets)."""
        spend = plan.taken * self.decider.calibration.to(plan.totals) + plan.level
        return spend @ self.limits.weights.to(spend).T

    def _capped(self, menu: Menu, worth: Tensor) -> Plan:
        plan = self.decider.decide(menu, self.offer, worth)
        return self._within_share(plan, menu.subjects.known.get("subject"), fill=True)

    def _within_share(self, plan: Plan, subject: Tensor | None, fill: bool) -> Plan:
        share, treat = self.limits.share, plan.treat
        if (
            fill
            and share is not None
            and not self.decider.goal.objective.is_linear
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
            ranked = ranked & (ranked.cumsum(0) <= share * len(plan) + 1e-9)
        return plan.treating(torch.empty_like(ranked).scatter_(0, order, ranked))

    def bracket(self, subjects: Log, prices: Prices) -> tuple[Plan, Plan]:
        """Each subject's action at the lower and at the higher prices."""
        worths = [prices.rich] if prices.rich.equal(prices.lean) else [prices.rich, prices.lean]
        # Results go into tables made at the start: small tensors kept between the large passing
        # ones would fragment the heap, and multiply the peak memory.
        plans: list[Plan] = []
        done = 0
        for menu in self.decider.forecaster.menus(subjects, self.offer, self.directions):
            parts = [self.decider.decide(menu, self.offer, worth) for worth in worths]
            plans = plans or [part.like(len(subjects)) for part in parts]
            for plan, part in zip(plans, parts, strict=True):
                plan.write(done, part)
            done += len(menu.level)
            if self.bar is not None:
                self.bar.update(len(menu.level))
        return plans[0], plans[-1]

    def settle(self, rich: Plan, lean: Plan, prices: Prices, subject: Tensor | None) -> Plan:
        """Move rows from the lean plan to the rich one, best value for money first."""
        rich, lean = (self._within_share(plan, subject, fill=True) for plan in (rich, lean))
        if not len(self.limits.amounts) or not len(rich):
            return rich
        amounts = self.limits.amounts.to(rich.totals)
        if (self._spend(lean).sum(0) > amounts * (1 + 1e-9)).any():
            if self.decider.forecaster.treats_everyone:
                least = ", ".join(f"{total:,.4g}" for total in self._spend(lean).sum(0))
                raise ValueError(
                    f"No plan meets the budget: everyone is treated, and the cheapest supported "
                    f"plan is expected to total {least}. Raise the budget."
                )
            rich, lean = lean, lean.treating(torch.zeros_like(lean.treat))
        extra = self._spend(rich) - self._spend(lean)
        price = (extra / (self.limits.weights @ self.decider.units).to(extra)).sum(1)
        gain = (rich.taken - lean.taken) @ prices.worth.to(extra)
        if not self.decider.reads_gains:
            gain = rich.priority.clamp(min=0)
        order = (gain / price).where(price > 0, torch.inf).argsort(descending=True, stable=True)
        fits = (self._spend(lean).sum(0) + extra[order].cumsum(0) <= amounts * (1 + 1e-9)).all(1)
        moved = torch.zeros_like(rich.treat)
        moved[order[: int(fits.nonzero().max()) + 1 if fits.any() else 0]] = True
        return self._within_share(rich.where(moved, lean), subject, fill=False)


def flag_unsound(decider: Decider, plan: Plan) -> None:
    if plan.treat.any() and not decider.goal.is_sound(plan.taken.mean(0).cpu()):
        warn(
            f"Under this plan the objective {decider.goal.objective!r} has a denominator that is "
            "not positive, or multiplies two negative effects, so its value misleads. Restate it "
            "so that each factor is a benefit."
        )
