"""CTPM's way from rows to a `TrainedPolicy`: outcome models, then the policy."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from causal_ppl.frames.log import Log
from causal_ppl.inference.estimation.learner import Learner, Models
from causal_ppl.inference.policy.action_values import ActionSet, ActionValueModel
from causal_ppl.inference.policy.allocation import Allocator, Limits
from causal_ppl.inference.policy.constant_actions import SUBJECTS, ConstantActions, survey_constants
from causal_ppl.inference.policy.decision_rule import DecisionRule
from causal_ppl.inference.policy.trained_policy import (
    TRAINING_ROWS,
    TrainedPolicy,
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
class PolicyLearner:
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
        self, log: Log, seed: int, like: TrainedPolicy | None, bar: tqdm | None
    ) -> TrainedPolicy:
        rng = np.random.default_rng(seed)
        models, featured = self.learner.fit(
            log, draw_seed(rng), like.models if like else None, bar=bar
        )
        acting = models if self.columns is None else self._projected(models, featured, rng)
        value_model, doses = ActionValueModel(acting, self.control_dose), self.learner.doses
        options = log.options.cpu()
        action_set = ActionSet.of(
            options,
            torch.arange(len(options)),
            options,
            models.logging.option.shares,
            self.option_charges,
            doses.points if doses else options.new_zeros(1),
        )
        rows = training_rows(log, action_set, rng)
        decision, constants = self._untrained(
            value_model, acting_view(rows, self.columns), action_set
        )
        experience = experience_of(decision, action_set, models, rows, self.columns)
        decision = train_policy(decision, experience, action_set, self.restarts, rng, bar)
        models = self.learner.with_users(models, log, seed)
        return TrainedPolicy(models, decision, action_set, constants, self.columns)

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
        families = tuple(Family.of(column) for column in y.T)
        learner = replace(self.learner, families=families, whole=None)
        seen = learner.logging(acting_view(log, self.columns), rng)[0]
        imagined = seen.with_features(
            replace(acting_view(swapped, self.columns), y=y, cluster=None)
        )
        return Models(seen, learner.outcomes(imagined, seen, rng))

    def _untrained(
        self, value_model: ActionValueModel, subjects: Log, action_set: ActionSet
    ) -> tuple[DecisionRule, ConstantActions]:
        """A decision rule that knows the scale of each quantity, and the best single actions."""
        goal, few = self.goal, subjects[:SUBJECTS]
        constants, units = survey_constants(value_model, few, action_set, goal)
        spreads = torch.cat([few.y.std(0).cpu(), units.new_ones(len(units) - few.y.shape[1])])
        units = torch.maximum(units, 1e-4 * spreads)
        policy = Policy(subjects.x.shape[1] + goal.size, self._chain(action_set))
        ones = torch.ones_like(units)
        decision = DecisionRule(
            value_model, goal, policy, {}, goal.gradient(units), units, ones, self.pair_columns
        )
        if not goal.objective.is_linear:
            plain = replace(decision, policy=Policy(policy.inputs, ()))
            limits = Limits.of(plain, None if value_model.treats_everyone else 0.3, None)
            decision = replace(
                decision,
                usual_gradient=Allocator(plain, action_set, limits).prices(few, len(few)).gradient,
            )
        return replace(decision, reads_gains=self.doubly_robust), constants

    def _chain(self, action_set: ActionSet) -> list[PolicyFactor]:
        width = len(self.pair_columns) or action_set.options.shape[1] - 2
        factors: list[PolicyFactor] = [SubjectPrior()]
        if width:
            factors.append(MatchingPrior(features=width, pairs=bool(self.pair_columns)))
        if self.learner.doses:
            factors.append(DoseLikelihood(features=width, kind=self.dose_likelihood))
        return [*factors, *self.factors]
