"""What each action uses of each limit, and the plan that fits them all."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from causal_ppl.frames.limits import MAX_STOCK_CELLS, refuse_above
from causal_ppl.frames.log import Log
from causal_ppl.inference.policy.action_values import ActionSet, ActionValues
from causal_ppl.inference.policy.allocation import settlement
from causal_ppl.inference.policy.allocation.alternatives import Alternatives
from causal_ppl.inference.policy.allocation.choice_problem import Problem
from causal_ppl.inference.policy.allocation.limits import Limits
from causal_ppl.inference.policy.decision_rule import DecisionRule
from causal_ppl.inference.policy.plans import Plan, Recipients

SPENDING_BONUS = 100.0  # typical gains for a typical use, where a limit must be used in full
MOST_NAMED = 6


@dataclass(frozen=True)
class Ledger:
    """Limits count each subject by its weight, scaled so that the mean weight is one."""

    decision: DecisionRule
    action_set: ActionSet
    limits: Limits

    @property
    def is_ranking(self) -> bool:
        """Whether the best plan is simply the top of a list."""
        return not (len(self.limits.amounts) or self.limits.has_counts)

    @property
    def takes_all(self) -> bool:
        """An objective that is not a sum takes a lone budget in full, even at a negative price."""
        is_lone = self.limits.share is None and len(self.limits.amounts) == 1
        return is_lone and not self.decision.goal.objective.is_linear

    @property
    def fills_share(self) -> bool:
        """The same for a share with no budget."""
        is_lone = self.limits.share is not None and not len(self.limits.amounts)
        return is_lone and not self.decision.goal.objective.is_linear

    @property
    def takes_losses(self) -> bool:
        """Whether an action that gains nothing may have to be given."""
        everyone = self.decision.value_model.treats_everyone
        return everyone or self.fills_share or self.limits.has_minimums

    @property
    def sizes(self) -> np.ndarray:
        """A typical spend from each budget, which is its unit in the linear program."""
        return (self.limits.weights @ self.decision.units).numpy()

    def amounts(self, rows: int) -> np.ndarray:
        """The predicted spends that keep the budgets for this many subjects."""
        curves = [self.decision.calibration[int(row.argmax())] for row in self.limits.weights]
        pairs = zip(curves, self.limits.amounts.tolist(), strict=True)
        return np.array([amount / curve.caution(amount / max(rows, 1)) for curve, amount in pairs])

    def charged(self, values: ActionValues) -> ActionValues:
        self.floor(values.effects)
        return values

    def floor(self, effects: Tensor) -> None:
        """No predicted saving pays for other rows, unless held-out rows showed that it is real."""
        for quantity in self.limits.weights.any(0).nonzero()[:, 0].tolist():
            effects[quantity].clamp_(min=self.decision.calibration[quantity].floor)

    def spend(self, plan: Plan) -> Tensor:
        """Each row's predicted spend, shaped (rows, budgets)."""
        return (plan.taken + plan.level) @ self.limits.weights.to(plan.effects).T

    def refuse_too_many(self, rows: int) -> None:
        cells, what = rows * len(self.limits.stock.labels), "rows times candidates with a capacity"
        refuse_above(cells, MAX_STOCK_CELLS, what, "Use `freeze` on a sample, or list fewer.")

    def room(self, level: Tensor, weight: Tensor) -> np.ndarray:
        """Of each limit, for subjects with these `relative` weights and their spend in any case."""
        count = int(weight.count_nonzero())
        room, budgets = self.limits.room(count), len(self.limits.amounts)
        # Charges pass through single precision, where 100 times 0.2 is a little over 20.
        amounts = self.amounts(count) * (1 + 3 * torch.finfo(torch.float32).eps)
        spent = self.limits.weights @ (weight @ level).cpu()
        room[:budgets] = (amounts - spent.numpy()) / self.sizes
        return room

    def dense_use(self, effects: Tensor) -> Tensor:
        """Of the budgets and the share, by actions with these effects along the last axis."""
        weights = self.limits.weights / torch.from_numpy(self.sizes)[:, None]
        share = torch.eye(weights.shape[1]).to(weights)[-1:][: self.limits.share is not None]
        return effects @ torch.cat([weights, share]).T.to(effects)

    def use(self, option: Tensor, effects: Tensor, groups: Tensor | None) -> sparse.csr_array:
        """Of each limit by each action."""
        limits, acts = self.limits, (option > 0).cpu().numpy()
        columns = limits.parted(np.arange(len(limits.room(0))))
        layers: list[tuple] = [*enumerate(self.dense_use(effects).cpu().numpy().T * acts)]
        if (stock := self.action_set.stock) is not None:
            place = stock[option.cpu().long()].numpy()
            layers.append((columns[2][place], place >= 0))
        for k, quota in enumerate(limits.quotas):
            assert groups is not None
            place = groups[:, k].cpu().numpy()
            layers.append((columns[3 + k][place], quota.sign * (acts & (place >= 0))))
        indices, data = (np.empty((len(acts), len(layers)), kind) for kind in ("i4", "f8"))
        for k, (column, amount) in enumerate(layers):
            indices[:, k], data[:, k] = column, amount
        ends = np.arange(len(acts) + 1, dtype=np.int32) * len(layers)
        shape = len(acts), sum(map(len, columns))
        use = sparse.csr_array((data.ravel(), indices.ravel(), ends), shape)
        use.eliminate_zeros()
        return use

    def bonus(self) -> np.ndarray:
        """What is paid for using each limit."""
        bonus = np.zeros(len(self.limits.room(0)))
        bonus[:1] = SPENDING_BONUS * (self.takes_all or self.fills_share)
        return bonus

    def problem(
        self, level: Tensor, listed: Alternatives, rows: Log | Recipients, budgets: bool = True
    ) -> tuple[Problem, Alternatives]:
        """The linear program, and the alternatives in its order. A subject's rows are one unit."""
        weight, unit = relative(rows.weight), torch.arange(len(level), device=listed.row.device)
        if rows.subject is not None:
            unit = rows.subject.unique(return_inverse=True)[1]
        if (unit[listed.row].diff() < 0).any():
            listed = listed[unit[listed.row].argsort(stable=True)]
        row = listed.row
        groups = None if rows.groups is None else rows.groups[row]
        use, room = self.use(listed.option, listed.effects, groups), self.room(level, weight)
        value = listed.value.cpu().double().numpy()
        if budgets or self.fills_share:
            value += use @ self.bonus()
        most = weight.new_zeros(int(unit.max()) + 1).scatter_reduce(0, unit, weight, "amax")
        if rows.subject is not None:
            own = (weight / most[unit]).nan_to_num(1.0)[row].cpu().numpy()
            value, use = value * own, sparse.diags_array(own) @ use
        if not budgets:
            use, room = use[:, len(self.sizes) :], room[len(self.sizes) :]
        return Problem(unit[row].int().cpu().numpy(), value, use, most.cpu().numpy(), room), listed

    def within_share(self, plan: Plan, rows: Log | Recipients) -> Plan:
        """Ties go to the earlier row, so the rows must be in `tie_order`."""
        share, subject = self.limits.share, rows.subject
        if share is None and subject is None:
            return plan
        treat = plan.priority.isfinite() if self.fills_share else plan.treat
        if subject is not None:
            treat = best_of_each(subject, plan.priority, treat)
        if share is not None:
            order = plan.priority.where(treat, -torch.inf).argsort(descending=True, stable=True)
            taken = (treat * rows.weight)[order].cumsum(0)
            fits = taken <= share * rows.weight.sum() * (1 + 1e-12)
            treat = treat & torch.empty_like(fits).scatter_(0, order, fits)
        return plan.treating(treat)

    def settle(self, plan: Plan, listed: Alternatives | None, rows: Recipients) -> Plan:
        """The best choice among the alternatives that meets every limit."""
        if listed is None or not len(plan):
            return self.within_share(plan, rows)
        if stranded := len(plan) - int(torch.bincount(listed.row).count_nonzero()):
            raise ValueError(
                f"`eligible` leaves {stranded:,} rows no supported action, and the log has no "
                "untreated baseline. Allow them more candidates, or leave them out."
            )
        problem, listed = self.problem(plan.level, listed, rows)
        try:
            chosen = settlement.settle(problem)
        except settlement.Conflict as conflict:
            raise self.refusal(conflict.limits) from None
        return listed[torch.from_numpy(chosen)].given(plan, self.action_set)

    def refusal(self, limits: list[int]) -> ValueError:
        described = self.limits.described(self.decision.goal)
        names = [described[limit] for limit in limits[:MOST_NAMED]]
        names += [f"{len(limits) - MOST_NAMED:,} more"] * (len(limits) > MOST_NAMED)
        cause = "Only eligible rows with a supported action can be treated"
        if self.decision.value_model.treats_everyone:
            cause = "The log has no untreated baseline, so everyone is treated"
        which = "these limits together" if len(names) > 1 else "this limit"
        return ValueError(f"No plan meets {which}: {'; '.join(names)}. {cause}. Loosen a limit.")


def relative(weight: Tensor) -> Tensor:
    return weight * weight.count_nonzero() / weight.sum().clamp(min=1e-300)


def best_of_each(subject: Tensor, priority: Tensor, treat: Tensor) -> Tensor:
    """Of each subject's treated rows, the first with the highest priority."""
    order = priority.where(treat, -torch.inf).argsort(descending=True, stable=True)
    ids = subject[order].unique(return_inverse=True)[1]
    place = torch.arange(len(ids), device=ids.device)
    is_first = place.scatter_reduce(0, ids, place, "amin", include_self=False)[ids] == place
    return treat & torch.empty_like(is_first).scatter_(0, order, is_first)
