"""Weights that carry residuals at logged doses over to one recommended dose."""

import torch
from torch import Tensor

from causal_ppl.frames.doses import NODES, Doses
from causal_ppl.frames.log import Log
from causal_ppl.inference.assignment.propensities import LoggingPolicy
from causal_ppl.inference.assignment.weights import FLOOR


def bandwidth(rows: int) -> float:
    """In standard deviations of the dose; it shrinks faster than the error-optimal rate."""
    return 2.4 * max(rows, 100) ** (-1 / 7)


def dose_weights(
    logging: LoggingPolicy, log: Log, planned: Log, width: float
) -> tuple[Tensor, Tensor]:
    """Each row's weight for its planned dose, and the mean of that weight given its covariates."""
    doses, known = logging.doses, log.known.dose
    assert doses is not None
    if doses.discrete:
        raw, safe = logging.dose_probability(log.given(planned.option, log.dose), planned.dose)
        covered = doses.covers(planned.dose)
        same = doses.bin_of(log.dose) == doses.bin_of(planned.dose)
        weight, mean = covered * same / safe, covered * raw / safe
    else:
        bins = logging.bins(log.x.double(), log.options[planned.option])
        if known is None and logging.uniform_dose:
            known = (bins[0] / doses.sizes.to(bins))[doses.bin_of(log.dose)]
        weight, mean = _kernel_weights(doses, bins, log.dose, planned.dose, known, width)
    return weight.where(planned.treated, 1.0), mean.where(planned.treated, 1.0)


def _kernel_weights(
    doses: Doses, bins: Tensor, logged: Tensor, target: Tensor, known: Tensor | None, width: float
) -> tuple[Tensor, Tensor]:
    """Each row's weight at its logged dose, and the weight's mean over that row's possible doses.

    `bins` holds each row's probabilities of the dose bins. The weights are those of a local
    quadratic under that row's own dose distribution, so they need no special case at a bound or a
    point mass. A mean below one shows that the row is rarely dosed near `target`.
    """
    own, shares = doses.bin_of(logged), doses.shares.to(bins)
    chance = bins.gather(1, own[:, None])[:, 0]
    nodes, size = doses.nodes.to(bins), (doses.upper - doses.lower).to(bins)
    ratio = torch.ones_like(chance)
    if known is not None:
        # A known density lets the weights aim at any convenient one: even within each bin.
        nodes = (
            doses.lower.to(bins)[:, None]
            + size[:, None] * (torch.arange(NODES).to(bins) + 0.5) / NODES
        )
        ratio = chance / doses.sizes.to(bins)[own] / known
    targets, which = target.unique(return_inverse=True)
    # Near an end of the range the window reaches further in, to keep its length.
    room = torch.minimum(targets - doses.lower[0], doses.upper[-1] - targets).clamp(min=0)
    widths = width + (width - room).clamp(min=0)
    powers = _kernel_powers((nodes - targets[:, None, None]) / widths[:, None, None], 5).mean(-2)[
        which
    ]
    hankel = torch.arange(3)[:, None] + torch.arange(3)
    moments = torch.einsum("nc,ncp->np", bins, powers)[:, hankel]
    usual = torch.einsum("c,ncp->np", shares, powers)[:, hankel]
    # Top up the moments of rows that are seldom dosed near the target: the dose's clipping rule.
    distance = (nodes.mean(1) - target[:, None]) / width
    near = _kernel_powers(2 * distance, 1)[..., 0] + 1e-9
    local = (bins * near).sum(1) / (shares * near).sum(1)
    lift = (5 * FLOOR - local).clamp(min=0)[:, None, None] * usual
    # Where hardly anyone at all was dosed, the weights must stay bounded too.
    lift = lift + (FLOOR / 2 - moments[:, :1, :1]).clamp(min=0) * torch.eye(3).to(bins)
    steady = torch.diag(moments.new_tensor([1e-6, 1e-3, 1e-3])) * (moments[:, :1, :1] + 1e-3)
    first = torch.linalg.solve(
        moments + lift + steady, torch.eye(3).to(bins)[0].expand(len(bins), 3)
    )
    first = first * doses.covers(target)[:, None]
    weight = (first * _kernel_powers((logged - target) / widths[which], 3)).sum(1)
    return weight * ratio, (first * moments[:, 0]).sum(1)


def _kernel_powers(distance: Tensor, count: int) -> Tensor:
    kernel = (1 - distance**2).clamp(min=0)
    return torch.stack([kernel * distance**power for power in range(count)], -1)
