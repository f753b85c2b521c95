"""A fitted logging policy as Pyro models."""

from typing import NamedTuple

from torch import Tensor

from causal_ppl.inference.assignment.propensities import LoggingPolicy
from causal_ppl.models.propensity import ArmPropensity, CandidatePropensity, DosePropensity


class Assignment(NamedTuple):
    """A model is None where the chances were given, or are the same for every subject."""

    arm: ArmPropensity | None
    candidate: CandidatePropensity | None
    dose: DosePropensity | None
    params: dict[str, Tensor]  # the fitted value of each site, for `poutine.condition`


def assignment_models(logging: LoggingPolicy) -> Assignment:
    arm = candidate = dose = None
    params: dict[str, Tensor] = {}
    if logging.arm is not None and logging.has_control:
        fit = logging.arm.best
        arm = ArmPropensity(fit.program.root, fit.precision, logging.arm.family.center)
        values = fit.program.unpack(fit.mean)
        params |= {f"arm_{site.name}": values[site.node][site.key] for site in fit.program.sites}
    if logging.option.params is not None:
        candidate = logging.option.model(CandidatePropensity)
        params |= {f"candidate_{key}": value for key, value in logging.option.params.items()}
    if logging.dose is not None and logging.dose.params is not None:
        dose = logging.dose.model(DosePropensity)
        params |= {f"dose_{key}": value for key, value in logging.dose.params.items()}
    return Assignment(arm, candidate, dose, params)
