"""Training several two-tower networks on an outcome in one run of minibatches."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from causal_ppl.frames.log import Inputs, action_columns
from causal_ppl.inference.fitting.gradient_descent import Adam, clearly_positive, schedule
from causal_ppl.models.likelihood import Likelihood
from causal_ppl.models.program import Program
from causal_ppl.models.towers import WEIGHT_SCALE, TwoTowers

MEMBERS, UNITS = 3, 64
BATCH, RATE = 512, 0.02
STEPS = (300, 3_000)  # the least and the most
SURVEYED_ROWS, LEAST_UNEXPLAINED = 10_000, 0.2
LASSO = 0.15  # on each covariate's weights, in sizes of a gradient that is all noise
BEHIND = 5.0  # standard errors of its log likelihood, by which a failed member trails the best


def untrained_towers(likelihood: Likelihood, rng: np.random.Generator) -> tuple[Program, Tensor]:
    """The network, and a random flat vector of weights for each member."""
    log = likelihood.log
    program = Program(TwoTowers(subject=log.x.shape[1], action=log.options.shape[1], units=UNITS))
    spreads = [np.full(site.prior.shape, site.prior.jitter).ravel() for site in program.sites]
    drawn = np.concatenate(spreads) * rng.standard_normal((MEMBERS, program.size))
    return program, torch.from_numpy(drawn).to(log.x.device, torch.float32)


def train_towers(
    program: Program,
    members: Tensor,
    rows: list[Tensor],
    likelihood: Likelihood,
    shape: float,
    epochs: int,
    rng: np.random.Generator,
) -> Tensor:
    """Go on from the members' weights, each on its own rows. `shape` is the noise's.

    Now and then a burst of large steps shuts a member's gate for good, and it loses the whole
    effect. So one that ends far behind the best is tried again at half the rate.
    """
    few = likelihood.sample(SURVEYED_ROWS)
    inputs, noise = few.log.inputs(torch.float32), replace(few.first_noise(), shape=shape)

    def heights(flat: Tensor) -> Tensor:
        return few.rows(program.compute(program.unpack(flat), inputs).double(), noise)

    trained = _descended(program, members, rows, likelihood, shape, epochs, RATE, rng)
    reached = [heights(member) for member in trained]
    best = max(reached, key=torch.sum)
    for k, own in enumerate(reached):
        if clearly_positive(best - own, BEHIND):
            start, seen = members[k : k + 1], rows[k : k + 1]
            again = _descended(program, start, seen, likelihood, shape, epochs, RATE / 2, rng)[0]
            trained[k] = again if heights(again).sum() > own.sum() else trained[k]
    return trained


def _descended(
    program: Program,
    members: Tensor,
    rows: list[Tensor],
    likelihood: Likelihood,
    shape: float,
    epochs: int,
    rate: float,
    rng: np.random.Generator,
) -> Tensor:
    """The less they leave unexplained, the weaker the prior, and the longer training pays.

    So a run that leaves far less than it began with is followed by another.
    """
    log, family, network = likelihood.log, likelihood.family, program.root
    x, y, options = log.x.float(), likelihood.y.float(), log.options.float()
    weight, unit = (log.weight / log.weight.mean()).float(), y.new_ones(())
    params = {k: v.clone().requires_grad_() for k, v in program.unpack(members)[network].items()}

    def inputs_of(batch: Tensor) -> Inputs:
        return Inputs(x[batch], action_columns(options, log.option[batch], log.dose[batch]))

    def gradients(value: Tensor, batch: Tensor) -> Tensor:
        """The score is the likelihood's gradient, which spares a pass through its density."""
        return weight[batch] * family.score(value.detach(), y[batch], unit, shape)[0]

    score, information = family.score(torch.zeros_like(y), y, unit, shape)
    usual, few = float(information.mean()), likelihood.sample_order[:SURVEYED_ROWS]
    noise = float((weight * score).std()) / usual / len(y) ** 0.5
    later = [value for key, value in params.items() if key != "input"]

    def unexplained() -> float:
        fitted = network.compute(params, inputs_of(few.expand(len(members), -1))).mean(0)
        share = gradients(fitted, few).var() / (weight * score)[few].var()
        return float(share.nan_to_num(1.0).clamp(LEAST_UNEXPLAINED, 1))

    def loss(batch: Tensor, decay: float) -> Tensor:
        value = network.compute(params, inputs_of(batch))
        penalty = LASSO * noise * params["input"][:, 1:].norm(dim=-1).sum()
        penalty = penalty + decay * sum(own[:, 1:].square().sum() for own in later) / 2
        return penalty - (value * gradients(value, batch)).sum() / (BATCH * usual)

    done = 0
    while True:
        left = unexplained()
        steps = int(np.clip(epochs * len(y) / BATCH, STEPS[0] / left, STEPS[1]))
        if steps <= 2 * done:
            break
        optimiser, done = Adam(params), steps
        decay = left * (noise / WEIGHT_SCALE) ** 2
        for own_rate in schedule(rate, steps):
            batch = [own[torch.from_numpy(rng.integers(len(own), size=BATCH))] for own in rows]
            with torch.enable_grad():
                optimiser.descend(loss(torch.stack(batch), decay), own_rate)
    return torch.cat([value.detach().flatten(1) for value in params.values()], 1)
