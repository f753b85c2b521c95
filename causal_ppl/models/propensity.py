"""Models of how the log chose: the arm, the candidate and the dose."""

import pyro
import pyro.distributions as dist
import torch
from pyro.nn import PyroModule
from torch import Tensor
from torch.nn.functional import pad

from causal_ppl.frames.log import Inputs
from causal_ppl.models.primitive import Graph, Primitive
from causal_ppl.models.priors import GroupLasso, Params, Prior, PriorModule


class ArmPropensity(PyroModule):
    """P(treated | x): a Bernoulli whose logit is `offset` plus any program.

    `precision` replaces the priors of the program's weights, as a fit's tuned ones do.
    """

    def __init__(
        self, logit: Primitive, precision: Tensor | None = None, offset: float = 0.0
    ) -> None:
        super().__init__()
        self.logit, self.precision, self.offset = logit, precision, offset

    def forward(self, x: Tensor, treated: Tensor | None = None) -> Tensor:
        graph, inputs = Graph(self.logit), Inputs(x, x.new_zeros(len(x), 2))
        value = graph.sampled(lambda own: graph.compute(own, inputs), x, self.precision, "arm_")
        logits = self.offset + value
        with pyro.plate("rows", len(x)):
            return pyro.sample("treated", dist.Bernoulli(logits=logits), obs=treated)


class ChoicePropensity(PriorModule):
    """A softmax over choices, with logits `log share + subject embedding · choice embedding`.

    Args:
        inputs: How many columns describe a row.
        features: What describes each choice; shape (choices, features).
        shares: Each choice's overall share, which is the model with all weights at zero.
        sparsity: The rate of a group lasso on the subject's columns, or zero for Normal priors.
    """

    site = "choice"
    HIDDEN, RANK = 16, 8

    def __init__(
        self, inputs: int, features: Tensor, shares: Tensor, sparsity: float = 0.0
    ) -> None:
        super().__init__()
        self.inputs, self.features, self.shares = inputs, features, shares
        self.sparsity = sparsity

    def priors(self) -> dict[str, Prior]:
        width, spread = self.features.shape[1], max(self.inputs, 1) ** -0.5
        hidden = Prior((self.inputs + 1, self.HIDDEN), jitter=spread)
        return {
            "hidden": GroupLasso.on(hidden, self.sparsity),
            "subject": GroupLasso.on(Prior((self.inputs + self.HIDDEN, self.RANK)), self.sparsity),
            "choice": Prior((width, self.RANK), jitter=max(width, 1) ** -0.5),
            "popularity": Prior((width,)),
        }

    def log_probs(self, params: Params, x: Tensor, more: Tensor | None = None) -> Tensor:
        """`more` are the last inputs. They broadcast with `x`, and are never crossed with it."""
        features, width = self.features.to(x), x.shape[-1]
        first = torch.cat([params["hidden"][1:], params["subject"][: self.inputs]], 1)
        signal = x @ first[:width] + pad(params["hidden"][0], (0, self.RANK))
        if more is not None:
            signal = signal + more @ first[width:]
        hidden, direct = signal.split([self.HIDDEN, self.RANK], -1)
        subject = direct + hidden.contiguous().tanh() @ params["subject"][self.inputs :]
        logits = subject @ (features @ params["choice"]).T
        usual = features @ params["popularity"] + self.shares.to(x).log()
        return (logits + usual).log_softmax(-1)

    def forward(self, x: Tensor, chosen: Tensor | None = None) -> Tensor:
        logits = self.sampled(lambda params: self.log_probs(params, x), x, self.site)
        with pyro.plate("rows", len(x)):
            return pyro.sample(self.site, dist.Categorical(logits=logits), obs=chosen)


class CandidatePropensity(ChoicePropensity):
    """q(j | x) over the candidates, or over the arms given treatment."""

    site = "candidate"


class DosePropensity(ChoicePropensity):
    """f(p | x, j) over bins of the dose, smooth across neighbouring bins."""

    site = "dose"

    @staticmethod
    def describe(points: Tensor) -> Tensor:
        """Features of the bins at `points`: a quadratic, which holds a Normal, plus bumps."""
        rank = torch.linspace(0, 1, len(points)).to(points)
        bumps = torch.exp(-30 * (rank[:, None] - torch.linspace(0, 1, 8).to(points)) ** 2)
        ends = torch.stack([rank == 0, rank == 1], 1)
        return torch.column_stack([3 * points, points**2, 2 * bumps, ends])
