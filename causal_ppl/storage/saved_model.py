"""What a file holds, and the check that a loaded model still computes what it did."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from causal_ppl.frames.log import Log
from causal_ppl.inference.fitted import Fitted, FittedPolicy
from causal_ppl.inference.policy.action_values import SHORTLIST

SUBJECTS = 8
# Relative and absolute. Decisions are in single precision, whose rounding depends on the processor.
TOLERANCES = {"outcomes": (1e-5, 1e-8), "decisions": (1e-3, 1e-3)}


@dataclass(frozen=True)
class SavedModel:
    estimator: str
    settings: dict[str, Any]
    fitted: Fitted
    probes: dict[str, Tensor]  # answers for made-up subjects

    @classmethod
    def of(cls, estimator: str, settings: dict[str, Any], fitted: Fitted) -> SavedModel:
        return cls(estimator, settings, fitted, _probes(fitted))

    def computes_as_saved(self) -> bool:
        models = self.fitted.models
        fits = [fit for m in (models.main, *models.outcomes) for fit in (*m.fits, m.best)]
        if any(fit.covariance.shape != (fit.program.size, len(fit.mean)) for fit in fits):
            return False
        now = _probes(self.fitted)
        return all(
            torch.allclose(now[name], then, TOLERANCES[name][0], TOLERANCES[name][1])
            for name, then in self.probes.items()
        )


def _probes(fitted: Fitted) -> dict[str, Tensor]:
    schema, device = fitted.schema, fitted.models.outcomes[0].best.mean.device
    x = torch.arange(float(SUBJECTS * len(schema.covariates.features))).sin().reshape(SUBJECTS, -1)
    subjects = schema.subjects(x).to(device)
    featured = fitted.models.logging.with_features(subjects.given(1, 0.3))
    probes = {"outcomes": fitted.models.predict(featured).cpu()}
    if isinstance(fitted, FittedPolicy):
        probes["decisions"] = _decisions(fitted, subjects).cpu()
    return probes


def _decisions(fitted: FittedPolicy, subjects: Log) -> Tensor:
    """The policy's utilities, with and without a price. Unlike their argmax, they move smoothly."""
    policy, decision = fitted.policy, fitted.policy.decision
    charges = subjects.weight.new_zeros(SUBJECTS, len(decision.goal.costs))
    subjects = policy.subjects(replace(subjects, x=subjects.x.float(), charges=charges))
    options = torch.arange(1, len(policy.action_set.options))[:SHORTLIST]
    values = next(decision.value_model.survey(subjects, policy.action_set, options))
    usual = decision.usual_gradient
    priced = (decision.relative(usual) - 0.5) / decision.units
    utilities = decision.utilities(values, policy.action_set)
    return torch.stack([*utilities(usual), *utilities(priced)])
