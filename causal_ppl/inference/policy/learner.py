"""CTPM's way from rows to a `Strategy`: outcome models, then the policy."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from causal_ppl.frames.log import Log
from causal_ppl.inference.estimation.nuisance import Learner, Models
from causal_ppl.inference.policy.action_values import Forecaster, Offer
from causal_ppl.inference.policy.allocation import Allocator, Limits
from causal_ppl.inference.policy.decision_rule import Decider
from causal_ppl.inference.policy.trained_policy import (
    TRAINING_ROWS,
    Constants,
    Strategy,
    acting_view,
    experience_of,
    training_rows,
)
from causal_ppl.inference.policy.training import train_policy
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
        rows = training_rows(log, offer, rng)
        decider, constants = self._untrained(forecaster, acting_view(rows, self.columns), offer)
        experience = experience_of(decider, offer, models, rows, self.columns)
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
