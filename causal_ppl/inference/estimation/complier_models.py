"""Effects on compliers, per row: the one search, on a pseudo-outcome whose mean is that effect.

Searching the outcome itself let chance in the baseline's score decide the effect's structure.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causal_ppl.frames.log import Log
from causal_ppl.frames.treatments import Action
from causal_ppl.inference.assignment.propensities import LoggingPolicy
from causal_ppl.inference.assignment.weights import FLOOR
from causal_ppl.inference.ensemble.learning import synthesise
from causal_ppl.inference.ensemble.mixture import Mixture
from causal_ppl.inference.ensemble.searches import quick_model
from causal_ppl.inference.estimation.learner import Learner, Models
from causal_ppl.models.families import Family
from causal_ppl.models.grammar import EffectGrammar

LEAST_COMPLIANCE = 0.1  # of the mean compliance: the least that is divided by
LEAST_SHARE = 1e-3


@dataclass(frozen=True, kw_only=True)
class ComplierModels(Models):
    """`outcomes` are quick models of the outcome and of take-up, given the instrument."""

    complier: Mixture  # of the effect itself
    share: float  # of compliers; negative if the instrument lowers take-up
    pilot: Mixture | float  # a first estimate of the effect
    is_weak: bool = False

    @property
    def main(self) -> Mixture:
        return self.complier

    def with_main(self, mixture: Mixture) -> ComplierModels:
        return replace(self, complier=mixture)

    def sides(self, log: Log, *actions: Action) -> list[Log]:
        if actions != ((1, 0.0), (0, 0.0)):
            raise ValueError(
                "With an instrument, effects are against the control. Leave out `treatment` and "
                "`baseline`, or refit with another `control`."
            )
        return [log.blind()]

    def effect(self, log: Log, action: Action, baseline: Action) -> Tensor:
        return self.complier.predict(*self.sides(log, action, baseline))[:, None]

    def compliance(self, log: Log) -> Tensor:
        """The chance that each row is a complier, kept clear of zero, with the sign of `share`."""
        few, many = _both(self.outcomes[1], log)
        return self.share * ((many - few) / self.share).clamp(min=LEAST_COMPLIANCE)

    def supports(self, log: Log) -> Tensor:
        has_compliers = self.compliance(log) / self.share > 1.001 * LEAST_COMPLIANCE
        return super().supports(log) & has_compliers & (not self.is_weak)

    def modelled(self, log: Log) -> Log:
        """Robinson's residual on residual, with the instrument's part of take-up as the treatment.

        Taking off what the rest of take-up did cancels errors in compliance, to first order.
        """
        (low, high), compliance = _both(self.outcomes[0], log), self.compliance(log)
        chance, pilot = self.logging.treated(log), self.pilot
        first = pilot.predict(log.blind()) if isinstance(pilot, Mixture) else pilot
        rest = log.y[:, 1] - self.outcomes[1].predict(log)
        moved = log.y[:, 0] - low.lerp(high, chance) - first * rest
        surprise = (log.option - chance).abs().clamp(min=FLOOR**2)
        lever = compliance * surprise.where(log.treated, -surprise)
        noise = (log.weight @ lever**2 / log.weight.sum()).sqrt() / lever.abs()
        return replace(log.blind(), y=(moved / lever)[:, None], noise=noise)


def _both(mixture: Mixture, log: Log) -> tuple[Tensor, Tensor]:
    """Without the instrument, and with it."""
    return mixture.predict(log.given(0)), mixture.predict(log.given(1))


@dataclass(frozen=True)
class ComplierLearner(Learner):
    complier_family: Family | None = None  # the main fit's, in whose units refits must be

    def models(
        self, log: Log, logging: LoggingPolicy, rng: np.random.Generator, **how: Any
    ) -> ComplierModels:
        loose, weight = replace(log, cluster=None), log.weight / log.weight.sum()
        parts = zip(log.y.T.contiguous(), self.families, (True, False), strict=True)
        quick = tuple(quick_model(loose, y, family, rng, curved) for y, family, curved in parts)
        change, share = (-float(weight @ torch.sub(*_both(own, log))) for own in quick)
        share = float(np.copysign(max(abs(share), LEAST_SHARE), share))
        ratio, grammar = change / share, self.recipe.grammar
        models = ComplierModels(logging, quick, complier=quick[0], share=share, pilot=ratio)
        rows = models.modelled(log)
        assert rows.noise is not None
        spread = float(weight @ ((rows.y[:, 0] - ratio) / rows.noise) ** 2) ** 0.5
        family = self.complier_family or Family(ratio, spread or 1.0)
        models = replace(models, pilot=quick_model(rows, rows.y[:, 0], family, rng))
        rows = models.modelled(log)
        grammar = EffectGrammar(grammar.name, grammar.extra, (*grammar.without, "saturation"))
        recipe = replace(self.recipe, grammar=grammar)
        return models.with_main(synthesise(rows, rows.y[:, 0], family, recipe, rng, **how))

    def after(self, models: Models) -> ComplierLearner:
        recipe, family = replace(self.recipe, skipped=models.main.hopeless), models.main.family
        return replace(self, recipe=recipe, complier_family=family, whole=models.logging)
