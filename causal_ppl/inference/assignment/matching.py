"""Inverse-propensity weights on the rows that got exactly their planned action."""

from typing import NamedTuple

import torch
from torch import Tensor

from causal_ppl.frames.doses import Doses
from causal_ppl.frames.limits import MAX_ARMS
from causal_ppl.frames.log import Log
from causal_ppl.inference.assignment.propensities import NEVER, LoggingPolicy, Probabilities
from causal_ppl.inference.assignment.weights import effective_size

# Effective rows that got exactly their planned action, below which rows that came near count too.
ENOUGH_MATCHES = 100
SELDOM_DOSED = 0.1  # of a continuous dose's overall share, below which it is partly extrapolated


class Matches(NamedTuple):
    weight: Tensor
    supported: Tensor  # the share of each row's planned action that logged rows can speak for
    covered: Tensor  # whether any can

    @classmethod
    def of(
        cls, logging: LoggingPolicy, log: Log, planned: Log, chances: Probabilities, is_open: Tensor
    ) -> Matches:
        """`chances` are those of each row's planned option. `is_open` is `had_a_chance`."""
        (raw, clipped), doses = chances, logging.doses
        ever = torch.cat([log.weight.new_ones(1), logging.option.shares.to(log.weight)]) > NEVER
        same = log.option == planned.option
        covered = ever[planned.option] & is_open & (raw > 0) | same & (raw == 1)
        weight, supported = same / clipped, raw / clipped
        if doses is not None and planned.treated.any():
            place = doses.bin_of(planned.dose)
            chance, safe = logging.dose_probability(
                log.given(planned.option, log.dose), planned.dose
            )
            weight = weight * ((doses.bin_of(log.dose) == place) / safe).where(planned.treated, 1.0)
            if not doses.discrete:
                safe = safe.maximum(SELDOM_DOSED * doses.shares.to(safe)[place])
            supported = supported * (chance / safe).where(planned.treated, 1.0)
            covered &= doses.covers(planned.dose) | ~planned.treated
        return cls(weight * covered, supported * covered, covered)


def lacks_matches(log: Log, doses: Doses | None, weight: Tensor) -> bool:
    """Whether too few rows got exactly their planned action to weight those alone."""
    if doses is not None and not doses.discrete:
        return True
    actions = (len(log.options) - 1) * (len(doses.values) if doses else 1)
    return actions > MAX_ARMS and effective_size(log.weight * weight) < ENOUGH_MATCHES
