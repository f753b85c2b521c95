"""Training wide networks on minibatches, to explain what a program leaves."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from causal_ppl.inference.fitting import jacobians
from causal_ppl.inference.fitting.gauss_newton import Fit
from causal_ppl.inference.fitting.gradient_descent import Adam
from causal_ppl.models.likelihood import Likelihood
from causal_ppl.models.networks import Network
from causal_ppl.models.operators import Add, Multiply
from causal_ppl.models.primitive import Positions, Primitive
from causal_ppl.models.readable import Treated

WIDTHS = (64, 16)
BATCH, RATE = 1_024, 0.01
CHECKED_SHARE, CHECKED_ROWS = 0.15, 30_000


@dataclass(frozen=True)
class Towers:
    """A network for the baseline and one for the effect, each with its own output weights."""

    columns: tuple[Positions, Positions]
    gated: bool
    params: dict[str, Tensor]

    @classmethod
    def at_random(
        cls,
        columns: tuple[Positions, Positions],
        gated: bool,
        like: Tensor,
        rng: np.random.Generator,
    ) -> Towers:
        params: dict[str, np.ndarray] = {}
        for tower, own in enumerate(columns):
            sizes = (len(own), *WIDTHS)
            for layer, (inputs, units) in enumerate(zip(sizes, WIDTHS, strict=False)):
                params[f"{tower}_{layer}"] = rng.normal(
                    0, (1 + inputs) ** -0.5, (1 + inputs, units)
                )
            params[f"{tower}_output"] = np.zeros(WIDTHS[-1])
        return cls(columns, gated, {key: like.new_tensor(v).float() for key, v in params.items()})

    @property
    def networks(self) -> list[Network]:
        return [
            Network(columns=own, layers=(self.params[f"{tower}_0"], self.params[f"{tower}_1"]))
            for tower, own in enumerate(self.columns)
        ]

    @property
    def node(self) -> Primitive:
        baseline, effect = self.networks
        return Add(baseline, Multiply(Treated(), effect) if self.gated else effect)


@dataclass(frozen=True)
class Residuals:
    """What a fit leaves, as a weighted regression. The first rows are kept out of training."""

    likelihood: Likelihood
    target: Tensor
    information: Tensor
    height: Tensor  # each row's log likelihood under the fit

    @classmethod
    def of(cls, fit: Fit, likelihood: Likelihood) -> Residuals:
        value = jacobians.values(fit.program, fit.mean, likelihood)
        score, information = likelihood.score(value, fit.noise)
        height = likelihood.rows(value, fit.noise)
        return cls(likelihood, (score / information).float(), information.float(), height)

    @property
    def held(self) -> int:
        return min(int(CHECKED_SHARE * len(self.likelihood)), CHECKED_ROWS)

    def gains(self, towers: Towers, networks: list[Network], rows: Tensor | slice) -> Tensor:
        """Each row's gain in log likelihood, to second order."""
        inputs = self.likelihood.log[rows].inputs(torch.float32)
        baseline, effect = (
            network.compute({"weight": towers.params[f"{tower}_output"]}, inputs)
            for tower, network in enumerate(networks)
        )
        value = baseline + (effect * inputs.action[:, 0] if towers.gated else effect)
        return self.information[rows] * value * (self.target[rows] - value / 2)

    def checked(self, towers: Towers) -> Tensor:
        """The log likelihood of each row that was kept out of training."""
        return self.gains(towers, towers.networks, slice(self.held)) + self.height[: self.held]

    def optimism(self, towers: Towers, rival: Tensor) -> float:
        """The gain per training row that is owed to having seen it.

        Subtracting a `rival` fit's log likelihoods takes out most of the rows' own noise.
        """
        rows = slice(min(len(rival), 8 * self.held))
        lead = self.gains(towers, towers.networks, rows) + self.height[rows] - rival[rows]
        return max(0.0, float(lead[self.held :].mean() - lead[: self.held].mean()))

    def train(self, towers: Towers, steps: int, rng: np.random.Generator) -> Towers:
        """Adam with a falling rate, under a group lasso on the columns, which mutes idle ones."""
        params = {key: value.clone().requires_grad_() for key, value in towers.params.items()}
        towers, optimiser, count = replace(towers, params=params), Adam(params), len(self.target)
        networks, usual = towers.networks, float(self.information.mean())
        # The size of a gradient that is all noise, which is what the lasso must outweigh.
        lasso = float((self.information * self.target).std()) / usual / count**0.5
        for step in range(steps):
            fall = (1 + math.cos(math.pi * step / steps)) / 2
            rows = torch.from_numpy(rng.integers(self.held, count, BATCH))
            with torch.enable_grad():
                inputs = (params[f"{tower}_0"][1:].norm(dim=1).sum() for tower in (0, 1))
                later = (v.square().sum() for key, v in params.items() if not key.endswith("0"))
                # It fades before the rate does, or every refit would share its shrinkage.
                penalty = fall**3 * lasso * (sum(inputs) + sum(later) / 2) / 2
                loss = penalty - self.gains(towers, networks, rows).mean() / usual
                optimiser.descend(loss, RATE * fall)
        return replace(towers, params={key: value.detach() for key, value in params.items()})
