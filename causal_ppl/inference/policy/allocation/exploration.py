"""Randomising a share of a plan's decisions, within its limits and with known chances.

The randomised rows are drawn first, and the others share what they leave. A row's chances mix the
draw's with what it would have got among those others.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from causal_ppl.frames.log import Log, PerRow
from causal_ppl.inference.policy.allocation.allocator import Allocator, Prices
from causal_ppl.inference.policy.allocation.alternatives import Alternatives
from causal_ppl.inference.policy.allocation.dose_spans import Spans
from causal_ppl.inference.policy.allocation.ledger import relative
from causal_ppl.inference.policy.plans import Plan, Recipients
from causal_ppl.runtime import chunks

HOLDOUT = 0.5  # of the randomised rows
LIMIT_SHARE = 0.5  # the most of any limit that they take, unless they are more of the rows
SAFETY = 3.0  # standard deviations by which their use stays inside a limit
REDRAWS = 100


@dataclass(frozen=True)
class Chances(PerRow):
    """Of being treated; then, given that, of the row's option, and of its dose as a density."""

    treated: Tensor
    option: Tensor
    dose: Tensor


@dataclass(frozen=True)
class Explorer:
    allocator: Allocator
    subjects: Log  # in `tie_order`
    share: float
    rng: np.random.Generator
    spans: Spans

    def _lots(self) -> Tensor:
        return torch.from_numpy(self.rng.random(len(self.subjects))).to(self.subjects.weight)

    def _kept(self, expected: np.ndarray, size: np.ndarray, room: np.ndarray) -> np.ndarray:
        """The part of an expected use, in steps of about `size`, that a limit can afford."""
        room = room.clip(0)
        safe = size * (np.sqrt(room / size + SAFETY**2 / 4) - SAFETY / 2) ** 2
        most = np.minimum(safe, max(LIMIT_SHARE, self.share) * room)
        return np.where(expected > most, most / expected.clip(1e-300), 1.0)

    @property
    def _treats_everyone(self) -> bool:
        return self.allocator.decision.value_model.treats_everyone

    def _option_odds(self) -> tuple[Tensor, Tensor]:
        """Each row's chance of treatment if it is randomised, and the odds of each option."""
        own, subjects = self.allocator, self.subjects
        odds = subjects.weight.new_ones(len(own.action_set.options) - 1)
        eligible = odds.new_ones(1, 1) if subjects.eligible is None else subjects.eligible.to(odds)
        chance = eligible.amax(1).expand(len(subjects)) * (1 if self._treats_everyone else HOLDOUT)
        if own.action_set.stock is None:
            return chance, odds
        even = eligible / eligible.sum(1, keepdim=True).clamp(min=1)
        even = even.expand(len(subjects), -1)
        totals = self.share * (relative(subjects.weight) * chance) @ even
        expected = (totals * even.shape[1] / len(odds)).expand_as(odds).cpu().numpy()
        room = np.append(own.limits.stock.rows, np.inf)[own.action_set.stock[1:].numpy()]
        odds = odds.new_tensor(self._kept(expected, np.ones(1), room))
        if self._treats_everyone:
            return chance, odds
        return chance * (even @ odds if even.shape[1] > 1 else odds.mean()), odds

    def _option_chances(self, odds: Tensor, rows: slice) -> Tensor:
        eligible = self.subjects.eligible
        table = odds[None] if eligible is None else odds * eligible[rows]
        return table.expand(rows.stop - rows.start, -1)

    def _dose_chances(self, option: Tensor, rows: slice) -> Tensor:
        """Even over the spans, within any range that such subjects or options always kept to."""
        model, offered = self.allocator.decision.value_model, self.allocator.action_set
        doses, ranges = offered.doses.to(option.device), model.models.logging.ranges
        is_open = (self.spans.place == torch.arange(len(doses))).to(option.device)
        if model.control_dose is not None:
            is_open &= (doses - model.control_dose).abs() > 1e-9
        table = is_open.expand(rows.stop - rows.start, -1)
        if ranges is not None:
            logged = offered.logged.to(option)[option[rows], None]
            inside = ranges.allows(self.subjects.x[rows], logged, doses[None])
            usual = table & inside.expand(len(table), 1, len(doses))[:, 0]
            table = usual.where(usual.any(1, keepdim=True), table)
        return table.double()

    def _pick(self, chances: Callable[[slice], Tensor], given: Tensor | None = None) -> Tensor:
        """A draw for each row; or, if choices are `given`, the chance of each."""
        lots, found = self._lots(), []
        for rows in chunks(len(lots), 64 + len(self.allocator.action_set.options)):
            table = chances(rows)
            table = table / table.sum(1, keepdim=True).clamp(min=1e-300)
            if given is None:
                found.append((table.cumsum(1)[:, :-1] <= lots[rows, None]).sum(1))
            else:
                found.append(table.gather(1, given[rows, None])[:, 0])
        return torch.cat(found)

    def _effects(self, row: Tensor, option: Tensor, place: Tensor, lot: Tensor) -> Tensor:
        own, parts = self.allocator, []
        for part in chunks(len(row), 64):
            dose = self.spans.dose(place[part].long(), lot[row[part]])
            planned = self.subjects[row[part]].given(option[part].long(), dose)
            parts.append(own.decision.value_model.effects_of(planned, own.action_set))
        own.ledger.floor(effects := torch.cat(parts, 1))
        return effects.T * (option > 0)[:, None]

    def plan(self) -> tuple[Plan, Tensor, Chances]:
        own, subjects, ledger = self.allocator, self.subjects, self.allocator.ledger
        (chance, odds), lot = self._option_odds(), self._lots()
        row, weight = torch.arange(len(lot), device=lot.device), relative(subjects.weight)
        of_options = partial(self._option_chances, odds)
        option = 1 + self._pick(of_options)
        place = self._pick(partial(self._dose_chances, option))
        effects = self._effects(row, option, place, lot)
        is_drawn, is_tried, prices = self._lots() < self.share, self._lots() < chance, None
        if own.limits.binds:
            use = ledger.use(option, effects, subjects.groups)
            chance, is_drawn, is_tried, prices = self._within_limits(use, chance, weight)
        zero = torch.zeros_like(effects[:, 0])
        tried = Alternatives(
            row.int(), (option * is_tried).int(), place.short(), zero, zero, effects
        )[is_drawn]
        usual, gradient = self._usual(tried, prices, lot)
        plan = usual.where(~is_drawn, tried.given(usual, own.action_set))
        final, wanted = (self._place(part) for part in (plan, usual))
        plan = replace(
            plan,
            dose=self.spans.dose(final, lot),
            effects=self._effects(row, plan.option, final, lot).double(),
        )
        by_option = self.share * chance * self._pick(of_options, plan.option - 1)
        by_dose = by_option * self._pick(partial(self._dose_chances, plan.option), final)
        follows = (1 - self.share) * usual.treat.double()
        treated = self.share * chance + follows
        follows = follows * (plan.option == usual.option)
        by_option, by_dose = by_option + follows, by_dose + follows * (final == wanted)
        density = by_dose / by_option / self.spans.size.to(lot)[final]
        return plan, gradient, Chances(treated.clamp(max=1), by_option / treated, density)

    def _place(self, plan: Plan) -> Tensor:
        offered = self.allocator.action_set.doses.to(plan.dose)
        return self.spans.place.to(plan.option)[(plan.dose[:, None] - offered).abs().argmin(1)]

    def _within_limits(
        self, use: sparse.csr_array, chance: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Prices]:
        """Lowered chances, who is randomised and who is then treated, and the others' prices."""
        own, count = self.allocator, int(weight.count_nonzero())
        room = own.ledger.room(weight.new_zeros(len(weight), own.decision.goal.size), weight)
        is_cap = np.copysign(1, own.limits.room(1)) > 0
        if self._treats_everyone:  # nobody can be left out, so only stock is a matter of luck
            is_cap[: len(own.limits.amounts)] = False
        else:
            mass = self.share * (weight * chance).cpu().numpy()
            expected, size = mass @ use, (mass @ use.power(2)) / (mass @ abs(use)).clip(1e-300)
            kept = np.where(is_cap, self._kept(expected, size.clip(1e-300), room), 1.0)
            budgets, share, _, *quotas = own.limits.parted(kept)
            lowest = np.full(len(weight), min([1.0, *budgets, *share]))
            for k, by_group in enumerate(quotas):
                assert self.subjects.groups is not None
                place = self.subjects.groups[:, k].cpu().numpy()
                lowest = np.minimum(lowest, np.append(by_group, 1.0)[place])
            chance = chance * chance.new_tensor(lowest)
        for _ in range(REDRAWS):
            is_drawn, is_tried = self._lots() < self.share, self._lots() < chance
            taken = (weight * (is_drawn & is_tried)).cpu().numpy() @ use
            if (taken <= room)[is_cap].all():
                break
        left = np.where(is_cap, 1 - taken / room.clip(1e-300), 1.0)
        left = left / np.where(is_cap, max(float((~is_drawn).double().mean()), 1e-3), 1.0)
        others = replace(own, limits=own.limits.with_room(own.limits.room(count) * left, count))
        return chance, is_drawn, is_tried, others.prices(own.sample(self.subjects), count)

    def _usual(
        self, tried: Alternatives, prices: Prices | None, lot: Tensor
    ) -> tuple[Plan, Tensor]:
        """What each row gets, or would have got, if it is not randomised.

        Each randomised row is held to its draw, and a copy of no weight makes its choice.
        """
        own, count = self.allocator, len(lot)
        if prices is None:
            return own.plan(self.subjects)
        plan, listed = own.offers(self.subjects, prices)
        effects = self._effects(listed.row.long(), listed.option, listed.dose, lot)
        drawn, source = tried.row.long(), torch.arange(count, device=lot.device)
        chooser = source.index_put((drawn,), count + torch.arange(len(drawn), device=lot.device))
        listed = replace(listed, row=chooser[listed.row.long()].int(), effects=effects)
        tried = replace(tried, effects=tried.effects * (tried.option > 0)[:, None])
        source = torch.cat([source, drawn])
        rows = Recipients.of(self.subjects)[source]
        rows.weight[count:] = 0
        try:
            settled = own.ledger.settle(plan[source], Alternatives.joined([listed, tried]), rows)
        except ValueError as error:
            raise ValueError(f"{error} Or lower `explore`, whose rows take their part.") from None
        return settled[chooser], prices.gradient


def explored(
    allocator: Allocator, subjects: Log, share: float, seed: int
) -> tuple[Plan, Tensor, Chances]:
    """The plan, the objective's gradient, and the chances of what each row got."""
    recipients = Recipients.of(subjects)
    order, marks = recipients.tie_order(), recipients.profile
    # Other batches get other draws.
    rng = np.random.default_rng([seed, int(marks.sum()) % 2**63])
    spans = Spans.of(
        allocator.decision.value_model.models.logging.doses, allocator.action_set.doses
    )
    plan, gradient, chances = Explorer(allocator, subjects[order], share, rng, spans).plan()
    return plan[order.argsort()], gradient, chances[order.argsort()]
