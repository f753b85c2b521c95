"""CTPM's procedure from rows to a decision rule: outcome models, policy, budget calibration."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from pyro.nn import PyroModule
from torch import Tensor
from tqdm.auto import tqdm

from causal_ppl.frames.log import Log
from causal_ppl.inference.allocation import PRICE_LADDER, Allocator, Limits
from causal_ppl.inference.decider import Decider, Plan
from causal_ppl.inference.draws import Draws, Estimate
from causal_ppl.inference.evaluation import Assignment, Evaluator
from causal_ppl.inference.menu import Forecaster, Menu, Offer
from causal_ppl.inference.nuisance import Learner, Models, Nuisance
from causal_ppl.inference.policy_training import Experience, objective_of, train_policy
from causal_ppl.models.families import Family
from causal_ppl.models.objective import Goal
from causal_ppl.models.policy import (
    DoseLikelihood,
    MatchingPrior,
    Policy,
    PolicyFactor,
    SubjectPrior,
)
from causal_ppl.runtime import draw_seed

TRAINING_CELLS = 4_000_000
TRAINING_ROWS = 100_000
CALIBRATION_SPREAD = 0.05  # the prior's sd for held-out spend over predicted spend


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


class PolicyModel(PyroModule):
    """A fitted strategy's policy as a Pyro model of logged rows; by default the fitted ones.

    Its sites are the policy's weights, and the factor `objective`. `params` has the fitted values.
    """

    def __init__(self, strategy: Strategy, log: Log | None) -> None:
        super().__init__()
        self.strategy, self.log = strategy, log
        self.params = {f"policy_{key}": value for key, value in strategy.decider.params.items()}
        self._prepared: tuple[Log, Experience] | None = None

    def forward(self, log: Log | None = None) -> None:
        log, strategy = self.log if log is None else log, self.strategy
        if log is None:
            raise ValueError("A loaded model holds no rows. Call it with `estimator.encode(data)`.")
        decider, offer = strategy.decider, strategy.offer
        if self._prepared is None or self._prepared[0] is not log:
            rows = _training_rows(log, offer, np.random.default_rng(0))
            self._prepared = (
                log,
                _experience(decider, offer, strategy.models, rows, strategy.columns),
            )
        experience, worth = self._prepared[1], decider.usual_worth
        reward = objective_of(decider, experience, worth, len(experience.weight))
        decider.policy(decider.choice(experience.menu, offer, worth), reward)


def _training_rows(log: Log, offer: Offer, rng: np.random.Generator) -> Log:
    return log[log.shuffle(rng)[: min(TRAINING_CELLS // offer.actions, TRAINING_ROWS)]]


def _experience(
    decider: Decider, offer: Offer, models: Models, rows: Log, columns: tuple[int, ...] | None
) -> Experience:
    worth = decider.usual_worth
    directions = torch.stack([worth + price * worth.clamp(max=0) for price in (0.0, *PRICE_LADDER)])
    menu = decider.forecaster.menu(acting_view(rows, columns), offer, directions)
    return Experience.of(decider, menu, offer, Nuisance.of(rows, models))


@dataclass(frozen=True)
class Procedure:
    """Everything about CTPM's training that does not depend on which rows it gets."""

    learner: Learner
    goal: Goal
    option_charges: Tensor
    control_dose: float | None
    columns: tuple[int, ...] | None
    pair_columns: tuple[int, ...]
    dose_likelihood: str
    factors: tuple[PolicyFactor, ...]
    doubly_robust: bool
    restarts: int

    def fit(
        self, log: Log, seed: int, like: Strategy | None, n_jobs: int | None, bar: tqdm | None
    ) -> Strategy:
        rng = np.random.default_rng(seed)
        models, featured = self.learner.fit(
            log, draw_seed(rng), like.models if like else None, "lean", n_jobs, bar
        )
        acting = models if self.columns is None else self._projected(models, featured, rng)
        forecaster, doses = Forecaster(acting, self.control_dose), self.learner.doses
        options = log.options.cpu()
        offer = Offer.of(
            options,
            torch.arange(len(options)),
            options,
            models.logging.option.shares,
            self.option_charges,
            doses.points if doses else options.new_zeros(1),
        )
        rows = _training_rows(log, offer, rng)
        decider, constants = self._untrained(forecaster, acting_view(rows, self.columns), offer)
        experience = _experience(decider, offer, models, rows, self.columns)
        decider = train_policy(decider, experience, offer, self.restarts, rng, bar)
        return Strategy(models, decider, offer, constants, self.columns)

    def _projected(self, models: Models, log: Log, rng: np.random.Generator) -> Models:
        """Models of the adjusted effects that read the policy covariates alone.

        Each row gets another row's action, so that the omitted covariates no longer confound.
        """
        log = log.sample(TRAINING_ROWS, rng)
        first, second = log.shuffle(rng), log.shuffle(rng)
        swapped = log[first].given(log.option[second], log.dose[second])
        y = models.predict(swapped) + (log.y - models.predict(log))[second]
        if models.logging.has_control:
            untreated = models.predict(swapped.given(0))
            y = y - untreated + untreated.mean(0)
        learner = replace(self.learner, families=tuple(Family.of(column) for column in y.T))
        seen = learner.logging(acting_view(log, self.columns), rng)[0]
        imagined = seen.with_features(
            replace(acting_view(swapped, self.columns), y=y, cluster=None)
        )
        return Models(seen, learner.outcomes(imagined, seen, rng, effort="lean"))

    def _untrained(
        self, forecaster: Forecaster, subjects: Log, offer: Offer
    ) -> tuple[Decider, Constants]:
        """A decider that knows the scale of each total, and the best single actions."""
        goal, few = self.goal, subjects[:1_000]
        menus = list(forecaster.survey(few, offer))
        units = (
            torch.cat([menu.totals.flatten(1) for menu in menus], 1)
            .square()
            .mean(1)
            .sqrt()
            .double()
            .cpu()
        )
        spreads = torch.cat([few.y.std(0).cpu(), units.new_ones(len(units) - few.y.shape[1])])
        units = torch.maximum(units, 1e-4 * spreads)
        parts = [Constants.of(menu, offer) for menu in menus]
        option, dose, totals = (
            torch.cat([getattr(part, name) for part in parts])
            for name in ("option", "dose", "totals")
        )
        constants = Constants(option, dose, totals, parts[0].level)
        policy = Policy(subjects.x.shape[1] + goal.size, self._chain(offer))
        ones = torch.ones_like(units)
        decider = Decider(
            forecaster, goal, policy, {}, goal.direction(units), units, ones, self.pair_columns
        )
        if not goal.objective.is_linear:
            plain = replace(decider, policy=Policy(policy.inputs, ()))
            limits = Limits.of(plain, None if forecaster.treats_everyone else 0.3, None)
            decider = replace(
                decider, usual_worth=Allocator(plain, offer, limits).prices(few, len(few)).worth
            )
        return replace(decider, reads_gains=self.doubly_robust), constants

    def _chain(self, offer: Offer) -> list[PolicyFactor]:
        width = len(self.pair_columns) or offer.options.shape[1] - 2
        factors: list[PolicyFactor] = [SubjectPrior()]
        if width:
            factors.append(MatchingPrior(features=width, pairs=bool(self.pair_columns)))
        if self.learner.doses:
            factors.append(DoseLikelihood(features=width, kind=self.dose_likelihood))
        return [*factors, *self.factors]


def calibration(pilot: Strategy, held_out: Log) -> Tensor:
    """For each outcome, held-out spend over predicted spend under a budget on it, shrunk to one.

    A price on predicted costs favours the rows whose costs are underestimated.
    """
    decider, ratios = pilot.decider, torch.ones_like(pilot.decider.units)
    held_out = held_out[: TRAINING_ROWS // 2]
    evaluator = Evaluator(Nuisance.of(held_out, pilot.models), decider, pilot.offer.charges)
    worth = decider.relative(decider.usual_worth)
    for outcome in range(len(decider.goal.outcomes)):
        if worth[outcome] > 0 or decider.forecaster.treats_everyone:
            continue
        prices = [
            (worth - price * torch.eye(len(worth))[outcome]) / decider.units for price in (0.2, 0.7)
        ]
        menus = decider.forecaster.menus(pilot.subjects(held_out), pilot.offer, torch.stack(prices))
        plans = [[decider.decide(menu, pilot.offer, price) for price in prices] for menu in menus]
        actual = predicted = torch.zeros_like(held_out.weight)
        for side in zip(*plans, strict=True):
            plan = Plan.joined(list(side))
            actual = actual + plan.treat * evaluator.gains(Assignment.of(plan)).totals[:, outcome]
            predicted = predicted + plan.taken[:, outcome]
        if predicted.sum() > 0:
            ratio = Estimate.mean(actual, held_out.weight, base=predicted)
            error = Draws.of([ratio], pd.RangeIndex(1), held_out.cluster).sd[0]
            trust = CALIBRATION_SPREAD**2 / (CALIBRATION_SPREAD**2 + error**2)
            ratios[outcome] = min(max(1 + trust * (ratio.value - 1), 0.8), 1.5)
    return ratios
