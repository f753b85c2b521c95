"""A trained decision rule, and how it sees a log."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from causal_ppl.frames.log import Log
from causal_ppl.inference.estimation.nuisance import Models, Nuisance
from causal_ppl.inference.policy.action_values import Menu, Offer
from causal_ppl.inference.policy.allocation import PRICE_LADDER, Limits
from causal_ppl.inference.policy.decision_rule import Decider
from causal_ppl.inference.policy.evaluation import Assignment
from causal_ppl.inference.policy.training import Experience

TRAINING_CELLS = 4_000_000
TRAINING_ROWS = 100_000


@dataclass(frozen=True)
class Constants:
    """Each single action's mean totals on the training rows."""

    option: Tensor
    dose: Tensor
    totals: Tensor
    level: Tensor

    @classmethod
    def of(cls, menu: Menu, offer: Offer) -> "Constants":
        """From a menu that lists the same options for every row."""
        weight = (menu.subjects.weight / menu.subjects.weight.sum()).to(menu.totals)
        support = torch.tensordot(weight, menu.allowed.float(), 1)
        slot, dose = (support >= 0.95 * support.max()).nonzero().cpu().T
        totals = torch.einsum("n,qnsd->sdq", weight, menu.totals).double().cpu()[slot, dose]
        return cls(
            menu.option[0].cpu()[slot],
            offer.doses[dose],
            totals,
            (weight.double() @ menu.level).cpu(),
        )

    def best(self, decider: Decider, limits: Limits, log: Log) -> Assignment:
        """The best one within the limits, given at random to as many as they allow."""
        room = limits.amounts / len(log) - limits.weights @ self.level
        spend = self.totals @ limits.weights.T
        affordable = (room / spend).where(spend > room, 1.0)
        treat = torch.cat(
            [affordable, spend.new_full((len(spend), 1), limits.share or 1.0)], 1
        ).amin(1)
        if decider.forecaster.treats_everyone:
            treat, excess = torch.ones_like(treat), (spend - room).clamp(min=0).sum(1)
        values = (
            decider.goal.sign * decider.goal.value((self.totals * treat[:, None]).T)
        ).nan_to_num(-torch.inf)
        if decider.forecaster.treats_everyone:
            values = values.where(excess == excess.min(), -torch.inf)
        elif decider.goal.objective.is_linear:
            treat = treat * (values > 0)
        best = values.argmax()
        plan = log.given(self.option[best], self.dose[best])
        return Assignment(treat[best].to(log.weight).expand(len(log)), plan.option, plan.dose)


@dataclass(frozen=True)
class Strategy:
    """A trained decision rule, with the models that can evaluate it on other rows."""

    models: Models
    decider: Decider
    offer: Offer
    constants: Constants
    columns: tuple[int, ...] | None  # the encoded policy covariates, if they are not all

    def subjects(self, log: Log) -> Log:
        """What the policy may read of a log."""
        return acting_view(log, self.columns)


def acting_view(log: Log, columns: tuple[int, ...] | None) -> Log:
    known = {key: value for key, value in log.known.items() if key in ("charges", "subject")}
    x = log.x if columns is None else log.x[:, list(columns)]
    return replace(log, x=x, propensity=None, known=known)


def training_rows(log: Log, offer: Offer, rng: np.random.Generator) -> Log:
    return log[log.shuffle(rng)[: min(TRAINING_CELLS // offer.actions, TRAINING_ROWS)]]


def experience_of(
    decider: Decider, offer: Offer, models: Models, rows: Log, columns: tuple[int, ...] | None
) -> Experience:
    worth = decider.usual_worth
    directions = torch.stack([worth + price * worth.clamp(max=0) for price in (0.0, *PRICE_LADDER)])
    menu = decider.forecaster.menu(acting_view(rows, columns), offer, directions)
    return Experience.of(decider, menu, offer, Nuisance.of(rows, models))
