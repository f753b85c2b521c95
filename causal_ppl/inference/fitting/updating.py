"""Taking further rows into a fit, from sums that need those rows only a block at a time."""

from dataclasses import replace

import torch
from torch import Tensor

from causal_ppl.inference.fitting import jacobians
from causal_ppl.inference.fitting.gauss_newton import Fit
from causal_ppl.models.likelihood import Likelihood

Equations = tuple[Tensor, Tensor]  # the log likelihood's gradient and curvature


def _linear(fit: Fit) -> list[int]:
    spans, places = fit.program.spans, range(fit.program.size)
    return [i for node, _ in fit.program.linear_parts for i in places[spans[node, "weight"]]]


def equations(fit: Fit, likelihood: Likelihood) -> Equations:
    """In the weights that the program is linear in. One long step could derail a network's."""
    program, linear = fit.program, _linear(fit)
    batches = likelihood.batches(program.size)
    blocks = ((rows, jacobians.linear_jacobian(program, own)[linear]) for rows, own in batches)
    value = jacobians.values(program, fit.mean, likelihood)
    return jacobians.normal_equations(blocks, likelihood, value, fit.noise)


def updated(fit: Fit, sums: list[Equations], narrows: bool) -> Fit:
    """One Newton step with the fit's posterior as the prior, which is exact for Normal noise.

    What the other weights add to the covariance stays.
    """
    if not sums:
        return fit
    gradient, curvature = (
        torch.stack(parts).sum(0).to(fit.mean) for parts in zip(*sums, strict=True)
    )
    linear = _linear(fit)
    others = sorted({*range(fit.program.size)} - {*linear})
    prior, shared = fit.covariance[linear][:, linear], fit.covariance[others][:, linear]
    prior = prior - shared.T @ torch.linalg.solve(fit.covariance[others][:, others], shared)
    posterior = torch.linalg.solve(torch.eye(len(linear)).to(prior) + prior @ curvature, prior)
    mean, covariance = fit.mean.clone(), fit.covariance.clone()
    mean[linear] += posterior @ gradient
    if narrows:
        index = torch.tensor(linear, device=mean.device)
        covariance[index[:, None], index] += (posterior + posterior.T) / 2 - prior
    return replace(fit, mean=mean, covariance=covariance)
