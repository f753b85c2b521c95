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
from causal_ppl.inference.ensemble.learning import synthesise
from causal_ppl.inference.ensemble.mixture import Mixture
from causal_ppl.inference.ensemble.searches import Recipe
from causal_ppl.inference.estimation.user_models import UserFits, UserModels
from causal_ppl.models.families import Family
from causal_ppl.models.family_names import choose_family
from causal_ppl.models.grammar import Grammar


@dataclass(frozen=True)
class Models:
    """How the log chose its actions, and a model of each outcome."""

    logging: LoggingPolicy
    outcomes: tuple[Mixture, ...]
    users: UserFits | None = None  # never saved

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
        return Models(replace(self.logging, blend=users.treated), self.outcomes, users)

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
            tuple(choose_family(y, "auto", None).of(y) for y in log.y.T),
            schema.actions.doses,
            is_uniform(schema.roles.candidate_propensity),
            is_uniform(schema.roles.dose_propensity),
        )

    def fit(
        self, log: Log, seed: int, like: Models | None = None, **how: Any
    ) -> tuple[Models, Log]:
        """The models, and the log with the out-of-fold propensity columns that they saw."""
        rng = np.random.default_rng(seed)
        logging, log = self.logging(log, rng)
        return Models(logging, self.outcomes(log, logging, rng, like, **how)), log

    def with_users(self, models: Models, log: Log, seed: int) -> Models:
        """The models with the user's beside them, fitted on the same rows and still unweighted."""
        if self.users is None:
            return models
        return replace(models, users=self.users.fit(log, len(self.families), seed))

    def logging(self, log: Log, rng: np.random.Generator) -> tuple[LoggingPolicy, Log]:
        uniform = self.uniform_option, self.uniform_dose
        return fit_logging_policy(log, self.doses, rng, *uniform, self.whole)

    def outcomes(
        self,
        log: Log,
        logging: LoggingPolicy,
        rng: np.random.Generator,
        like: Models | None = None,
        **how: Any,
    ) -> tuple[Mixture, ...]:
        return tuple(
            synthesise(
                log,
                log.y[:, k].contiguous(),
                family,
                self.recipe,
                rng,
                parents=logging.parents,
                like=like.outcomes[k] if like else None,
                **how,
            )
            for k, family in enumerate(self.families)
        )
