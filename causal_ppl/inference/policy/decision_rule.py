"""A trained policy applied to a menu at given prices."""

from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from causal_ppl.inference.policy.action_values import Forecaster, Menu, Offer
from causal_ppl.models.objective import Goal
from causal_ppl.models.policy import CONFIDENCE, Choice, Policy


@dataclass(frozen=True)
class Plan:
    """For each subject: whether to treat, and the action that treating would mean."""

    treat: Tensor
    option: Tensor
    dose: Tensor
    priority: Tensor  # the policy's net gain from treating; -inf where no action is supported
    totals: Tensor  # (rows, totals) of that action
    level: Tensor  # (rows, totals), as in `Menu`
    familiar: Tensor

    def __len__(self) -> int:
        return len(self.treat)

    def __getitem__(self, rows: Any) -> "Plan":
        return Plan(*(getattr(self, part.name)[rows] for part in fields(self)))

    @classmethod
    def joined(cls, plans: list["Plan"]) -> "Plan":
        return cls(*(torch.cat([getattr(p, part.name) for p in plans]) for part in fields(cls)))

    def like(self, rows: int) -> "Plan":
        """An unfilled plan of this kind, for `write`."""
        columns = (getattr(self, part.name) for part in fields(self))
        return Plan(*(column.new_empty(rows, *column.shape[1:]) for column in columns))

    def write(self, start: int, other: "Plan") -> None:
        for part in fields(self):
            getattr(self, part.name)[start : start + len(other)] = getattr(other, part.name)

    def where(self, keep: Tensor, other: "Plan") -> "Plan":
        pairs = [(getattr(self, part.name), getattr(other, part.name)) for part in fields(self)]
        return Plan(*(a.where(keep if a.dim() == 1 else keep[:, None], b) for a, b in pairs))

    def treating(self, treat: Tensor) -> "Plan":
        return replace(self, treat=treat)

    @property
    def taken(self) -> Tensor:
        """Each row's totals under the plan."""
        return self.totals * self.treat[:, None]


@dataclass(frozen=True)
class Decider:
    """Everything that a recommendation needs.

    A vector of `worth` says what a unit of each total is worth, net of any shadow price.
    """

    forecaster: Forecaster
    goal: Goal
    policy: Policy
    params: dict[str, Tensor]
    usual_worth: Tensor  # the objective's gradient at the unlimited plan for the training rows
    units: Tensor  # the typical size of each total
    calibration: Tensor  # held-out spend over predicted spend, for each total
    pair_columns: tuple[int, ...] = ()
    reads_gains: bool = True  # false for the inverse-propensity estimator
    learned: bool = True  # whether held-out rows backed the learned factors

    def relative(self, worth: Tensor) -> Tensor:
        """Worth per typical size, scaled so that a typical gain is about one."""
        scaled = worth * self.units.to(worth)
        return scaled / scaled.norm(dim=-1, keepdim=True).clamp(min=1e-300)

    def gains(self, menu: Menu, worth: Tensor) -> Tensor:
        """Unit-free net gains, for one vector of worth or for one per row."""
        weights = (self.relative(worth) / self.units.to(worth)).to(menu.totals)
        if weights.dim() == 1:
            return torch.tensordot(weights, menu.totals, 1)
        return (weights.T[..., None, None] * menu.totals).sum(0)

    def choice(self, menu: Menu, offer: Offer, worth: Tensor) -> Choice:
        x = menu.subjects.x
        prices = 2 * (self.relative(worth) - self.relative(self.usual_worth.to(worth)))
        candidate = offer.options.to(x)[menu.option][..., 2:]
        if self.pair_columns:
            candidate = x[:, None, list(self.pair_columns)]
        doses = self.forecaster.models.logging.doses
        place = x.new_full((1,), 0.5)
        if doses is not None:
            place = ((offer.doses - doses.lower[0]) / (doses.upper[-1] - doses.lower[0])).to(x)
        gain = self.gains(menu, worth) if self.reads_gains else torch.zeros_like(menu.totals[0])
        subject = torch.cat([x, prices.to(x).expand(len(x), -1)], 1)
        return Choice(subject, candidate, 0.02 + 0.96 * place.clamp(0, 1), gain, menu.allowed)

    def decide(self, menu: Menu, offer: Offer, worth: Tensor) -> Plan:
        """The policy's most probable action for each subject, treating those who gain."""
        params = {key: value.to(menu.totals) for key, value in self.params.items()}
        whom, action = self.policy.logits(params, self.choice(menu, offer, worth), self.learned)
        best = action.flatten(1).argmax(1)
        rows = torch.arange(len(best), device=best.device)
        slot, dose = best // len(offer.doses), best % len(offer.doses)
        possible = menu.allowed[rows, slot, dose]
        priority = (whom[rows, slot, dose].double() / CONFIDENCE).where(possible, -torch.inf)
        return Plan(
            treat=possible & ((priority > 0) | self.forecaster.treats_everyone),
            option=menu.option.expand(len(best), -1)[rows, slot],
            dose=offer.doses.to(best.device)[dose],
            priority=priority,
            totals=menu.totals[:, rows, slot, dose].T.double() * possible[:, None],
            level=menu.level,
            familiar=menu.familiar,
        )
