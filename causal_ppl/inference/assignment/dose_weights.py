"""Weights that carry residuals at logged doses over to one recommended dose."""

import torch
from torch import Tensor

from causal_ppl.frames.doses import NODES, Doses
from causal_ppl.inference.assignment.propensities import FLOOR


def bandwidth(rows: int) -> float:
    """In standard deviations of the dose; it shrinks faster than the error-optimal rate."""
    return 2.4 * max(rows, 100) ** (-1 / 7)


def dose_weights(
    doses: Doses, cells: Tensor, logged: Tensor, target: Tensor, known: Tensor | None, width: float
) -> tuple[Tensor, Tensor]:
    """Each row's weight at its logged dose, and the weight's mean over that row's possible doses.

    `cells` holds each row's probabilities of the dose cells. On continuous doses the weights are
    those of a local quadratic under that row's own dose distribution, so they need no special
    case at a bound or a pile. A mean below one shows that the row is rarely dosed near `target`.
    """
    own, shares = doses.cell(logged), doses.shares.to(cells)
    chance = cells.gather(1, own[:, None])[:, 0]
    if doses.discrete:
        wanted = doses.cell(target)
        chance = cells.gather(1, wanted[:, None])[:, 0]
        clipped = chance.clamp(min=FLOOR * shares[wanted])
        covered = doses.covers(target)
        return covered * (own == wanted) / (
            clipped if known is None else known
        ), covered * chance / clipped

    nodes, size = doses.nodes.to(cells), (doses.upper - doses.lower).to(cells)
    ratio = torch.ones_like(chance)
    if known is not None:
        # A known density lets the weights aim at any convenient one: even within each cell.
        nodes = (
            doses.lower.to(cells)[:, None]
            + size[:, None] * (torch.arange(NODES).to(cells) + 0.5) / NODES
        )
        ratio = chance / (size * doses.feature.scale).where(size > 0, 1.0)[own] / known
    targets, which = target.unique(return_inverse=True)
    # Near an end of the range the window reaches further in, to keep its length.
    room = torch.minimum(targets - doses.lower[0], doses.upper[-1] - targets).clamp(min=0)
    widths = width + (width - room).clamp(min=0)
    powers = _kernel_powers((nodes - targets[:, None, None]) / widths[:, None, None], 5).mean(-2)[
        which
    ]
    hankel = torch.arange(3)[:, None] + torch.arange(3)
    moments = torch.einsum("nc,ncp->np", cells, powers)[:, hankel]
    usual = torch.einsum("c,ncp->np", shares, powers)[:, hankel]
    # Top up the moments of rows that are seldom dosed near the target: the dose's clipping rule.
    distance = (nodes.mean(1) - target[:, None]) / width
    near = _kernel_powers(2 * distance, 1)[..., 0] + 1e-9
    local = (cells * near).sum(1) / (shares * near).sum(1)
    lift = (5 * FLOOR - local).clamp(min=0)[:, None, None] * usual
    # Where hardly anyone at all was dosed, the weights must stay bounded too.
    lift = lift + (FLOOR / 2 - moments[:, :1, :1]).clamp(min=0) * torch.eye(3).to(cells)
    steady = torch.diag(moments.new_tensor([1e-6, 1e-3, 1e-3])) * (moments[:, :1, :1] + 1e-3)
    first = torch.linalg.solve(
        moments + lift + steady, torch.eye(3).to(cells)[0].expand(len(cells), 3)
    )
    first = first * doses.covers(target)[:, None]
    weight = (first * _kernel_powers((logged - target) / widths[which], 3)).sum(1)
    return weight * ratio, (first * moments[:, 0]).sum(1)


def _kernel_powers(distance: Tensor, count: int) -> Tensor:
    kernel = (1 - distance**2).clamp(min=0)
    return torch.stack([kernel * distance**power for power in range(count)], -1)
