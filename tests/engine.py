"""Small logs built straight from tensors, for tests below the estimators."""

import numpy as np
import torch

from causal_ppl.frames.log import Log
from causal_ppl.models.families import Family
from causal_ppl.models.likelihood import Likelihood


def make_log(outcome, n=400, d=3, seed=0, cluster=None):
    """`outcome(x, t, rng)` gives y."""
    rng = np.random.default_rng(seed)
    x, t = rng.normal(size=(n, d)).astype(np.float32), rng.integers(2, size=n)
    return Log(
        x=torch.tensor(x),
        option=torch.tensor(t),
        dose=torch.zeros(n, dtype=torch.float64),
        y=torch.tensor(outcome(x, t, rng), dtype=torch.float64)[:, None],
        weight=torch.ones(n, dtype=torch.float64),
        options=torch.tensor([[0.0, 0.0], [1.0, 0.0]], dtype=torch.float64),
        cluster=None if cluster is None else torch.tensor(cluster),
    )


def likelihood_of(log, family=Family):
    return Likelihood.of(log, log.y[:, 0], family.of(log.y[:, 0]))


def linear(x, t, rng):
    return x[:, 0] - 0.5 * x[:, 1] + t + rng.normal(size=len(t))
