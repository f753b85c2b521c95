"""Keeping outliers and unusually noisy rows from buying structure."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from causal_ppl.inference.fitting import jacobians
from causal_ppl.inference.fitting.gauss_newton import Fit
from causal_ppl.inference.search.rule_sampler import RuleSampler
from causal_ppl.models.families import Noise
from causal_ppl.models.likelihood import Likelihood

ROW_GAIN = 4.0  # the most nats that one row may earn a base model or a rule
# Nats charged for each unit by which a rule's own rows are noisier than the model assumes.
NOISE_SURCHARGE = 10.0
CLIP = 3.7  # median absolute residuals: 2.5 standard deviations of Normal noise
# Clipping must cut the variance by a factor between these. Beyond, the tails are the outcome.
HEAVY_TAILS = (1.5, 20)
WILD = 6.0  # standard deviations, which Normal noise passes once in 500 million rows


def gain_from_outliers(richer: Fit, simpler: Fit, likelihood: Likelihood) -> float:
    """How much of a gain in likelihood is owed to outliers, or to unusually noisy rows."""
    new, old = (jacobians.values(f.program, f.mean, likelihood) for f in (richer, simpler))
    gains = likelihood.rows(new, simpler.noise) - likelihood.rows(old, simpler.noise)
    lucky = gains.abs() > ROW_GAIN

    def height(value: Tensor) -> float:
        # Absorbing an outlier also lowers the noise, which flatters every other row.
        noise = likelihood.fit_noise(value, simpler.noise, 0.0)
        return float(likelihood.rows(value, noise).sum())

    patched = height(new.where(lucky, old))
    single = patched - height(old) - ROW_GAIN * float(gains[lucky].sign().sum())
    score, information = likelihood.score(new, richer.noise)
    change = (new - old).square().masked_fill(lucky, 0)
    dispersion = float(change @ score**2 / (change @ information + 1e-12))
    return max(0.0, single) + max(0.0, height(new) - patched) * (1 - 1 / max(dispersion, 1.0))


def surcharges(
    sweep: RuleSampler, response: Tensor, blocks: Iterable[tuple[slice, Tensor]], residual: Tensor
) -> np.ndarray:
    """Extra cost for rules that rest on a few rows, or on unusually noisy ones.

    Its cost grows by the factor by which its gain is overstated: by single rows that earn it more
    than `ROW_GAIN`, and by its weight's sandwich variance. Residuals are clipped for the latter,
    since large ones are mostly structure that has yet to be found. A rule counts for what it adds
    to the base model and the other rules in use, since two like rules can single out a row between
    them. The Jacobian's `blocks` and `residual` are in units of the noise.
    """
    members, kept = sweep.members, len(response)
    among = sweep.matrix[members].to(response)
    # What is left of a member is its column of the inverse, which includes the member itself.
    among[:, members] /= -among[:, members].diagonal()
    own = torch.from_numpy(~sweep.active).to(response)
    others = torch.cat([response * own - response[:, members] @ among, among]).T
    used = [*range(kept), *(kept + member for member in members)]
    pivots = np.where(sweep.active, 1.0, np.maximum(sweep.table.diagonal(), sweep.precision))
    weight, moments = response.new_tensor(sweep.vector / pivots), response.new_zeros(())
    for rows, block in blocks:
        is_new = own.to(block)[:, None]
        part = torch.addmm(block[kept:] * is_new, others.to(block), block[used], alpha=-1)
        value = part * weight.to(block)[:, None]
        errors = torch.addcmul(residual[rows].to(block), value, is_new, value=-1)
        gains = errors.add(value, alpha=0.5).mul_(value)
        raw, capped = gains.sum(1), gains.clamp_(max=ROW_GAIN).sum(1)
        mass = part.square_().sum(1)
        noise = errors.square_().clamp_(max=2 * ROW_GAIN).mul_(part).sum(1)
        moments = moments + torch.stack([raw, capped, mass, noise]).double()
    gain, earned, total, spread = moments.cpu().numpy()
    # The prior counts as well-behaved rows, so a rule that adds next to nothing is left alone.
    noisier = ((spread - total) / (total + sweep.precision)).clip(0)
    return NOISE_SURCHARGE * (noisier + (gain - earned) / earned.clip(1))


def without_wild_residuals(likelihood: Likelihood, value: Tensor, noise: Noise) -> Likelihood:
    """For choosing rules. Two that each seem harmless could otherwise single out a wild row."""
    if not likelihood.family.is_quadratic:
        return likelihood
    residual, limit = likelihood.y - value, WILD * likelihood.scale(noise)
    if (residual.abs() <= limit).all():
        return likelihood
    return replace(likelihood, y=value + residual.clamp(-limit, limit))


def winsorised(likelihood: Likelihood, fit: Fit) -> Likelihood | None:
    """The outcome with its residuals clipped, if they have heavy tails on both sides.

    It serves only to choose structure. Weights come from the raw outcome, so means stay unbiased.
    """
    if not likelihood.family.is_quadratic:
        return None
    value, scale = (
        jacobians.values(fit.program, fit.mean, likelihood),
        likelihood.scale(fit.noise),
    )
    residual = (likelihood.y - value) / scale
    limit = CLIP * residual.abs().median()
    tails = sorted([int((residual > limit).sum()), int((residual < -limit).sum())])
    clipped = residual.clamp(-limit, limit)
    least, most = HEAVY_TAILS
    if 2 * tails[0] < tails[1] or not least < residual.var() / clipped.var() < most:
        return None
    return replace(likelihood, y=(value + scale * clipped).float().double())
