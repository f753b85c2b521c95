"""Training a `ChoicePropensity` toward its posterior mode, stopped early on held-out rows."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from causal_ppl.inference.fitting.gradient_descent import Adam, clearly_positive, first_values
from causal_ppl.models.propensity import ChoicePropensity
from causal_ppl.runtime import chunks

BATCH, STEPS, CHECK_EVERY, PATIENCE = 512, 1_200, 25, 4
RATE = 0.03
MAX_CHECK_ROWS = 5_000
LASSO = 0.3  # times the root of the rows, since most covariates play no part in the choice


@dataclass(frozen=True)
class ChoiceFit:
    """A fitted `ChoicePropensity`. With no parameters, every row has the overall shares."""

    features: Tensor
    shares: Tensor
    params: dict[str, Tensor] | None = None
    sparsity: float = 0.0

    def model[M: ChoicePropensity](self, kind: type[M]) -> M:
        assert self.params is not None
        return kind(len(self.params["hidden"]) - 1, self.features, self.shares, self.sparsity)

    def probabilities(self, x: Tensor, more: Tensor | None = None) -> Tensor:
        if self.params is None:
            return self.shares.to(x).expand(*x.shape[:-1], -1)
        model = self.model(ChoicePropensity)
        params = {key: value.to(x) for key, value in self.params.items()}
        return model.log_probs(params, x, more).exp()


def fit_choices(
    x: Tensor,
    chosen: Tensor,
    weight: Tensor,
    features: Tensor,
    rng: np.random.Generator,
    whole: ChoiceFit | None = None,
) -> ChoiceFit:
    """Fit to rows in random order. The covariates are used only if held-out rows call for them.

    They are not tried on part of a log if the fit to the `whole` of it had no use for them.
    """
    counts = torch.bincount(chosen, weight, len(features)) + 1e-9
    flat = ChoiceFit(features, counts / counts.sum())
    held = min(len(x) // 4, MAX_CHECK_ROWS)
    is_known_flat = whole is not None and whole.params is None and len(whole.shares) == len(counts)
    if held < 20 or is_known_flat:
        return flat
    x, weight = x.float(), (weight / weight.mean()).float()
    model = ChoicePropensity(x.shape[1], features, flat.shares, LASSO * len(x) ** 0.5)
    params, priors = first_values(model.priors(), x, rng), model.distributions(x)
    optimiser = Adam(params)

    def fit_of(rows: slice | Tensor) -> Tensor:
        return weight[rows] * model.log_probs(params, x[rows]).gather(1, chosen[rows, None])[:, 0]

    @torch.no_grad()
    def check() -> Tensor:
        return torch.cat([fit_of(rows) for rows in chunks(held, 4 * len(features))])

    start = best = check()
    kept, waited = None, 0
    for step in range(1, STEPS + 1):
        rows = torch.from_numpy(rng.integers(held, len(x), BATCH))
        with torch.enable_grad():
            prior = sum(priors[key].log_prob(value) for key, value in params.items())
            rate = RATE / (1 + step / 100 + waited)
            optimiser.descend(-prior / len(x) - fit_of(rows).mean(), rate)
        if step % CHECK_EVERY == 0:
            checked, waited = check(), waited + 1
            if checked.mean() > best.mean() + 2e-4:
                best, waited = checked, 0
                kept = {key: value.detach().clone() for key, value in params.items()}
            if waited == (PATIENCE if kept else 3):
                break
    is_better = clearly_positive(best - start, 0.5)
    return ChoiceFit(features, flat.shares, kept, model.sparsity) if is_better else flat
