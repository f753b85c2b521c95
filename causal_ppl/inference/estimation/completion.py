"""Censored and missing outcomes, made complete.

A completed outcome is the model's prediction, plus whatever was learned of the row beyond that,
over the chance of learning it. Its mean is the outcome's if either model is right.
"""

import torch
from torch import Tensor

from causal_ppl.frames.log import Log
from causal_ppl.inference.assignment.weights import FLOOR
from causal_ppl.inference.ensemble.mixture import Mixture
from causal_ppl.models.hazard import Hazard
from causal_ppl.runtime import chunks

WIDTH = 512  # cells for each row, over all the tables with a column for each knot


def completed(mixture: Mixture, log: Log, y: Tensor) -> Tensor:
    """For a log with its propensity columns. A complete outcome stays as it is."""
    if isinstance(family := mixture.family, Hazard):
        parts = chunks(len(log), WIDTH)
        return torch.cat([_uncensored(mixture, family, log[rows], y[rows]) for rows in parts])
    responds = ~y.isnan()
    if mixture.loss is None and responds.all():
        return y
    chance = responds.double().mean() if mixture.loss is None else mixture.loss.predict(log)
    predicted = mixture.predict(log)
    return predicted + (y - predicted).nan_to_num() / chance.clamp(min=FLOOR)


def followed(mixture: Mixture, log: Log) -> Tensor:
    """The share of each row's outcome that like rows were seen to have; the rest is modelled."""
    if mixture.loss is None:
        return torch.ones_like(log.weight)
    if not isinstance(family := mixture.family, Hazard):
        seen = (mixture.loss.predict(log) / FLOOR).clamp(max=1)
        zeros = mixture.zeros
        return seen if zeros is None else seen.masked_fill(zeros.hold(log.inputs().action), 1.0)
    loss, knots = mixture.loss, _knots(mixture, family, log)

    def of_chunk(part: Log) -> Tensor:
        seen = (_survival(loss, part, knots[:-1]) / FLOOR).clamp(max=1)
        return 1 + (seen.diff() * _survival(mixture, part, knots[1:-1])).sum(1)

    return torch.cat([of_chunk(log[rows]) for rows in chunks(len(log), WIDTH)])


def _knots(mixture: Mixture, family: Hazard, log: Log) -> Tensor:
    further = getattr(mixture.loss and mixture.loss.family, "knots", ())
    return log.weight.new_tensor([*family.knots, *further]).clamp(max=family.horizon).unique()


def _survival(mixture: Mixture, log: Log, times: Tensor) -> Tensor:
    """At times that all rows share, or that have a row for each."""
    family, inputs = mixture.family, log.inputs()
    assert isinstance(family, Hazard)
    height, total = family.baseline(times), times.new_zeros(())
    for part in mixture.components:
        value = part.program.compute(part.program.unpack(part.mean.to(inputs.x)), inputs)
        value = value.expand(len(log))[:, None]
        total = total + part.weight * family.average(value, lambda v: family.outliving(v, height))
    return total


def _uncensored(mixture: Mixture, family: Hazard, log: Log, y: Tensor) -> Tensor:
    """With Q(t) the expected outcome of a row that outlives t: Q(0), plus each change in Q.

    Summed by parts, this is the augmented estimator of Robins and Rotnitzky.
    """
    knots, (time, is_event) = _knots(mixture, family, log), family.follow_up(y)
    alive, payoffs = _survival(mixture, log, knots).clamp(min=1e-200), family.payoffs(knots)
    mass = torch.cat([-alive.diff(), alive[:, -1:]], 1)
    expected = (mass * payoffs).flip(1).cumsum(1).flip(1) / alive
    expected = expected.where(alive > 1e-100, payoffs)
    path = knots.minimum(time[:, None])
    changes = expected.diff() * path.diff() / knots.diff()
    jump = is_event * (family.payoff(time) - expected[:, 0] - changes.sum(1))
    changes = torch.column_stack([changes, jump])
    if mixture.loss is not None:
        # A change is seen by the rows that were followed up to the step before it.
        when = torch.column_stack([(path[:, :-1] + path[:, 1:] + family.step) / 2, time])
        changes = changes / _survival(mixture.loss, log, when - family.step).clamp(min=FLOOR)
    return expected[:, 0] + changes.sum(1)
