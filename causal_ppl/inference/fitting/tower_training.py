"""Training several two-tower networks on an outcome in one run of minibatches."""

import numpy as np
import torch
from torch import Tensor

from causal_ppl.frames.log import Inputs, action_columns
from causal_ppl.inference.fitting.gradient_descent import adam, descend, schedule
from causal_ppl.models.likelihood import Likelihood
from causal_ppl.models.program import Program
from causal_ppl.models.towers import TwoTowers

MEMBERS, UNITS = 3, 64
BATCH, RATE = 512, 0.02
STEPS = (300, 3_000)  # the least and the most
LASSO = 0.15  # on each covariate's weights, in sizes of a gradient that is all noise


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
    """Go on from the members' weights, each on its own rows. `shape` is the noise's."""
    log, family, network = likelihood.log, likelihood.family, program.root
    x, y, options = log.x.float(), likelihood.y.float(), log.options.float()
    weight, unit = (log.weight / log.weight.mean()).float(), y.new_ones(())
    params = {k: v.clone().requires_grad_() for k, v in program.unpack(members)[network].items()}
    score, information = family.score(torch.zeros_like(y), y, unit, shape)
    usual = float(information.mean())
    lasso = LASSO * float((weight * score).std()) / usual / len(y) ** 0.5
    optimiser, steps = adam(params, RATE), int(np.clip(epochs * len(y) / BATCH, *STEPS))
    for _ in schedule(optimiser, steps):
        batch = torch.stack(
            [own[torch.from_numpy(rng.integers(len(own), size=BATCH))] for own in rows]
        )
        inputs = Inputs(x[batch], action_columns(options, log.option[batch], log.dose[batch]))
        with torch.enable_grad():
            value = network.compute(params, inputs)
            # The score is the likelihood's gradient, which spares a pass through its density.
            gradient = weight[batch] * family.score(value.detach(), y[batch], unit, shape)[0]
            penalty = lasso * params["input"][:, 1:].norm(dim=-1).sum()
            descend(optimiser, penalty - (value * gradient).sum() / (BATCH * usual))
    return torch.cat([value.detach().flatten(1) for value in params.values()], 1)
