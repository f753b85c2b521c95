"""Rows with models that never saw them, and what estimates need to know of the two."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from causal_ppl.frames.limits import MAX_ARMS
from causal_ppl.frames.log import Log
from causal_ppl.inference.assignment.balancing import Balancer, has_many_columns
from causal_ppl.inference.estimation.dose_smoothing import Roughness
from causal_ppl.inference.estimation.learner import Models
from causal_ppl.inference.estimation.rare_events import RareEvents
from causal_ppl.inference.search import level_screening
from causal_ppl.inference.search.level_screening import Term


@dataclass(frozen=True)
class Nuisance:
    """Rows, each with the mean of the models that were trained without it."""

    log: Log
    fold: Tensor  # (rows, splits): which of the models those are
    models: tuple[Models, ...]

    @classmethod
    def of(cls, log: Log, models: Models) -> Nuisance:
        return cls(log, torch.zeros_like(log.option)[:, None], (models,))

    @cached_property
    def _parts(self) -> list[tuple[Models, Tensor, Log]]:
        places = [
            (models, (self.fold == k).any(1).nonzero()[:, 0])
            for k, models in enumerate(self.models)
        ]
        return [
            (models, rows, models.logging.with_features(self.log[rows]))
            for models, rows in places
            if len(rows)
        ]

    def each(self, compute: Callable[[Models, Log, Tensor], Sequence[Tensor]]) -> list[Tensor]:
        """Apply `compute(models, their rows, the rows' positions)`, and average for each row."""
        results: list[Tensor] = []
        counts = torch.zeros_like(self.log.weight)
        for models, rows, log in self._parts:
            parts = [part.double() for part in compute(models, log, rows)]
            results = results or [part.new_zeros(len(self.log), *part.shape[1:]) for part in parts]
            counts[rows] += 1
            for result, part in zip(results, parts, strict=True):
                result[rows] += part
        return [(result.t() / counts).t() for result in results]

    @cached_property
    def _outcomes(self) -> list[Tensor]:
        def of_fold(models: Models, log: Log, _: Tensor) -> list[Tensor]:
            y = models.completed(log)
            return [y, y - models.stacked(log)]

        return self.each(of_fold)

    @property
    def y(self) -> Tensor:
        """The outcomes, completed where they were censored or missing."""
        return self._outcomes[0] if self.models[0].outcomes else self.log.y

    @property
    def residual(self) -> Tensor:
        return self._outcomes[1]

    @cached_property
    def rare_events(self) -> RareEvents:
        return RareEvents.of(self.log.y, [mixture.family for mixture in self.models[0].outcomes])

    @cached_property
    def noise(self) -> Tensor:
        """The size of each outcome's residuals."""
        return (self.log.weight @ self.residual**2 / self.log.weight.sum()).sqrt().clamp(min=1e-300)

    def gains(self, predicted: Tensor) -> Tensor:
        """Predictions less those for one fixed action, in units of the noise."""
        return (predicted - self._reference) / self.noise

    @cached_property
    def _reference(self) -> Tensor:
        option = int(not self.models[0].logging.has_control)
        return self.each(lambda models, log, _: [models.stacked(log.given(option))])[0]

    def _typical(self, plan: Log) -> Tensor:
        """The predictions for an average subject at each row's dose."""

        def of_fold(models: Models, log: Log, rows: Tensor) -> list[Tensor]:
            average = replace(log, x=torch.zeros_like(log.x)).without_levels()
            return [models.stacked(models.logging.with_features(average).given(1, plan.dose[rows]))]

        return self.each(of_fold)[0]

    @cached_property
    def _roughness(self) -> Roughness | None:
        log, doses = self.log, self.models[0].logging.doses
        if doses is None or doses.discrete or len(log.options) > 2 or not log.treated.any():
            return None
        return Roughness.of(doses, log, self._typical(log), self.residual)

    def roughness(self, plan: Log) -> Tensor | float:
        """The part of each prediction that is a doubtful detail of the dose curve."""
        return 0.0 if self._roughness is None else self._roughness.at(plan, self._typical(plan))

    @cached_property
    def logged_roughness(self) -> Tensor | float:
        return self.roughness(self.log)

    @cached_property
    def is_randomised(self) -> bool:
        """Whether the chance of each part of the action is known."""
        known, logging = self.log.known, self.models[0].logging
        option = known.options is not None or known.option is not None or logging.uniform_option
        return (
            (known.treated is not None or not logging.has_control)
            and (option or len(self.log.options) <= 2)
            and (known.dose is not None or logging.uniform_dose or logging.doses is None)
        )

    @cached_property
    def confounding_levels(self) -> list[Term]:
        """The groupings that some model needed or left in its residuals, and any mixed clusters."""
        log = self.log
        if self.is_randomised or not log.groupings:
            return []
        mixtures = [m for part in self.models for m in (part.logging.arm, *part.outcomes) if m]
        terms = [term for m in mixtures for term in Term.all_in(m.fits[0].program, log)]
        for error in self.residual.T if self.models[0].outcomes else ():
            terms += level_screening.clustered(level_screening.single_terms(log), log, error)
        terms = [Term(t.groupings) for t in terms if t not in level_screening.cluster_terms(log)]
        if level_screening.confounds_within(log):
            terms.append(Term(()))
        return list(dict.fromkeys(terms))

    @property
    def needs_balancing(self) -> bool:
        """Whether inverse propensities fall short even where the planned action was logged."""
        is_wide = has_many_columns(self.log) and not self.is_randomised
        return is_wide or bool(self.confounding_levels)

    @cached_property
    def balancer(self) -> Balancer:
        log, doses = self.log, self.models[0].logging.doses
        evenness = torch.ones_like(log.weight)
        if doses is not None or len(log.options) > MAX_ARMS:
            evenness = self.each(lambda models, part, _: [models.logging.evenness(part)])[0]
        residual = gains = log.y[:, :0]
        if self.models[0].outcomes:
            residual = (self.residual + self.logged_roughness) / self.noise
            gains = self.gains(self.y - self.residual)
        evenness = evenness * self.had_a_chance
        return Balancer(log, doses, self.confounding_levels, evenness, residual, gains)

    @cached_property
    def fold_differences(self) -> Tensor:
        """How the cross-fitted intercepts differ between the rows of one level.

        Each fold's table mirrors the other fold's actions, so this would pass for an effect.
        """
        if not self.confounding_levels or len(self.models) == 1:
            return torch.zeros_like(self.log.y)
        return torch.stack([self.balancer.purged(part) for part in self.each(_intercepts)[0].T], 1)

    def only(self, rows: Tensor) -> Nuisance:
        return Nuisance(self.log[rows], self.fold[rows], self.models)

    @cached_property
    def had_a_chance(self) -> Tensor:
        return self.models[0].logging.had_a_chance(self.log)

    def comparable(self) -> Nuisance:
        """With no weight on the rows whose arm was certain, of which the log can show nothing."""
        if self.had_a_chance.all():
            return self
        return replace(self, log=replace(self.log, weight=self.log.weight * self.had_a_chance))

    def probability(self, option: Tensor | int) -> tuple[Tensor, Tensor]:
        """P(option) for each row, as it is and as clipped."""
        wanted = self.log.given(option).option
        raw, clipped = self.each(
            lambda models, log, rows: models.logging.probability(log, wanted[rows])
        )
        return raw, clipped


def _intercepts(models: Models, log: Log, _: Tensor) -> list[Tensor]:
    """What levels add to each outcome under one fixed action."""
    log = log.given(int(not models.logging.has_control))
    return [models.predict(log) - models.predict(log.without_levels())]
