"""The outcome and logging models together, and the procedure that fits them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causal_ppl.frames.doses import Doses
from causal_ppl.frames.known import is_uniform
from causal_ppl.frames.log import Log
from causal_ppl.frames.schema import Schema
from causal_ppl.frames.treatments import Action
from causal_ppl.inference.assignment.propensities import LoggingPolicy, fit_logging_policy
from causal_ppl.inference.ensemble.family_choice import with_baseline
from causal_ppl.inference.ensemble.learning import synthesise
from causal_ppl.inference.ensemble.mixture import Mixture
from causal_ppl.inference.ensemble.searches import Recipe
from causal_ppl.inference.estimation import completion
from causal_ppl.inference.estimation.user_models import UserFits, UserModels
from causal_ppl.models.families import Family
from causal_ppl.models.family_names import choose_family
from causal_ppl.models.grammar import Grammar
from causal_ppl.models.hazard import Hazard


@dataclass(frozen=True)
class Models:
    """How the log chose its actions, and a model of each outcome."""

    logging: LoggingPolicy
    outcomes: tuple[Mixture, ...]
    users: UserFits | None = None  # never saved

    @property
    def main(self) -> Mixture:
        """The ensemble whose effects are reported."""
        return self.outcomes[0]

    def with_main(self, mixture: Mixture) -> Models:
        return replace(self, outcomes=(mixture, *self.outcomes[1:]))

    def modelled(self, log: Log) -> Log:
        """The rows as the main ensemble is fitted to them."""
        return log

    def sides(self, log: Log, *actions: Action) -> list[Log]:
        """Where the main ensemble's means, or their difference, answer for these actions."""
        return [log.given(*action) for action in actions]

    def completed(self, log: Log) -> Tensor:
        """The outcomes, with stand-ins of the right mean wherever some were censored or missing."""
        pairs = zip(self.outcomes, log.y.T, strict=False)
        own = [completion.completed(mixture, log, y) for mixture, y in pairs]
        return torch.stack(own, 1) if own else log.y

    def followed(self, log: Log) -> Tensor:
        """How much of each row's outcomes like rows were seen to have, from 0 to 1."""
        return torch.stack([completion.followed(own, log) for own in self.outcomes]).amin(0)

    def is_followed(self, log: Log) -> Tensor:
        return self.followed(log) > 0.5

    def supports(self, log: Log) -> Tensor:
        """Whether like subjects got each row's action, and mostly had their outcomes seen."""
        return self.logging.supports(log) & self.is_followed(log)

    def predict(self, log: Log) -> Tensor:
        """Expected outcomes, shaped (rows, outcomes), for a log with its propensity columns."""
        return torch.stack([mixture.predict(log) for mixture in self.outcomes], 1)

    def stacked(self, log: Log) -> Tensor:
        """The same, blended with any model of the user's. It serves the doubly robust scores."""
        ours = self.predict(log)
        return ours if self.users is None else self.users.outcomes(log, ours)

    def with_shares(self, shares: tuple[Tensor, float]) -> Models:
        assert self.users is not None
        users = replace(self.users, shares=shares)
        return replace(self, logging=replace(self.logging, blend=users.treated), users=users)

    def stacked_like(self, other: Models) -> Models:
        return self if other.users is None else self.with_shares(other.users.shares)

    def effect(self, log: Log, action: Action, baseline: Action) -> Tensor:
        log = self.logging.with_features(log)
        return self.predict(log.given(*action)) - self.predict(log.given(*baseline))


@dataclass(frozen=True)
class Learner:
    """The procedure that turns any rows of one log into `Models`."""

    recipe: Recipe
    families: tuple[Family, ...]
    doses: Doses | None
    uniform_option: bool = False
    uniform_dose: bool = False
    whole: LoggingPolicy | None = None  # of the log that these rows are part of
    users: UserModels | None = None

    @classmethod
    def default(cls, schema: Schema, log: Log) -> Learner:
        """The default search, with each outcome's own family."""
        return cls(
            Recipe(Grammar(without=("wide",)), are_arms=schema.actions.candidate is None),
            outcome_families(schema, log),
            schema.actions.doses,
            is_uniform(schema.roles.candidate_propensity),
            is_uniform(schema.roles.dose_propensity),
        )

    def fit(self, log: Log, seed: int) -> Models:
        rng = np.random.default_rng(seed)
        logging, log = self.logging(log, rng)
        return self.models(log, logging, rng)

    def after(self, models: Models) -> Learner:
        """Refits keep the main fit's model of the noise, and skip what was hopeless on all rows."""
        (first,) = self.families
        family = replace(models.main.family, ceiling=first.ceiling, intercepts=first.intercepts)
        recipe = replace(self.recipe, skipped=models.main.hopeless)
        return replace(self, recipe=recipe, families=(family,), whole=models.logging)

    def with_users(self, models: Models, log: Log, seed: int) -> Models:
        """The models with the user's beside them, fitted on the same rows and still unweighted."""
        if self.users is None:
            return models
        y = log.y[:, : len(self.families)]
        if any(times := [isinstance(family, Hazard) for family in self.families]):
            completed = models.completed(models.logging.with_features(log))
            y = completed.where(y.new_tensor(times).bool(), y)
        return replace(models, users=self.users.fit(log, y, seed))

    def logging(self, log: Log, rng: np.random.Generator) -> tuple[LoggingPolicy, Log]:
        uniform = self.uniform_option, self.uniform_dose
        return fit_logging_policy(log, self.doses, rng, *uniform, self.whole)

    def models(
        self, log: Log, logging: LoggingPolicy, rng: np.random.Generator, **how: Any
    ) -> Models:
        """For a log with its out-of-fold propensity columns."""
        outcomes = (
            synthesise(
                log, y.contiguous(), family, self.recipe, rng, parents=logging.parents, **how
            )
            for y, family in zip(log.y.T, self.families, strict=False)
        )
        return Models(logging, tuple(outcomes))


def outcome_families(
    schema: Schema, log: Log, first: str = "auto", by_arm: bool = False
) -> tuple[Family, ...]:
    """The `first` outcome's may be named. Only a look `by_arm` finds amounts."""
    families: list[Family] = []
    for name, y in zip(schema.roles.outcomes, log.y.T.contiguous(), strict=True):
        if follow_up := schema.roles.follow_up(name):
            hazard = Hazard.up_to(follow_up.horizon, y, follow_up.measure)
            families.append(with_baseline(hazard, log, y, np.random.default_rng(0)))
            continue
        y, arm = y[~y.isnan()], log.option[~y.isnan()] if by_arm else None
        families.append(choose_family(y, "auto" if families else first, name, arm).of(y))
    return tuple(families)
