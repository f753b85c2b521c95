"""Making exponentials level off where the rows stop showing that they rise."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from causal_ppl.inference.ensemble.mixture import Mixture
from causal_ppl.inference.fitting import jacobians
from causal_ppl.inference.fitting.gauss_newton import Fit
from causal_ppl.inference.search.astar import MARGIN
from causal_ppl.models.likelihood import Likelihood
from causal_ppl.models.operators import Exp
from causal_ppl.models.primitive import Primitive
from causal_ppl.models.program import Program

HEADROOM = math.log(2)  # an exponential may reach twice the lowest cap that fits the rows
CAPPED_SHARE = 0.02  # of the rows, at most, lie above that cap


def with_ceilings(mixture: Mixture, likelihood: Likelihood) -> Mixture:
    family = mixture.family
    if family.link == "log":
        fit = mixture.fits[0]
        value = jacobians.values(fit.program, fit.mean, likelihood)
        top = _lowest_cap(value, lambda cap: likelihood.rows(value.clamp(max=cap), fit.noise))
        family = replace(family, ceiling=min(top + HEADROOM, family.ceiling))
    fits = tuple(_bounded(fit, likelihood) for fit in mixture.fits)
    return replace(mixture, family=family, fits=fits, best=_bounded(mixture.best, likelihood))


def _lowest_cap(exponent: Tensor, heights: Callable[[float], Tensor]) -> float:
    """The lowest cap on the exponent under which the rows' log likelihood is about as high."""
    ranks = 2 ** torch.arange(1 + int(math.log2(max(CAPPED_SHARE * len(exponent), 1)))) - 1
    caps = exponent.sort(descending=True).values[ranks].tolist()
    totals = [float(heights(cap).sum()) for cap in caps]
    return min(c for c, total in zip(caps, totals, strict=True) if total >= max(totals) - MARGIN)


def _bounded(fit: Fit, likelihood: Likelihood) -> Fit:
    def heights(link: Exp, cap: float) -> Tensor:
        program = _capped(fit.program, {link: cap})
        return likelihood.rows(jacobians.values(program, fit.mean, likelihood), fit.noise)

    ceilings = {
        link: min(_lowest_cap(exponent, partial(heights, link)) + HEADROOM, Exp.LARGEST_EXPONENT)
        for link, exponent in _exponents(fit, likelihood).items()
    }
    return replace(fit, program=_capped(fit.program, ceilings)) if ceilings else fit


def _exponents(fit: Fit, likelihood: Likelihood) -> dict[Exp, Tensor]:
    """Each link's exponent on each row; zero where the row's arm switches the link off."""
    links = [node for node in fit.program.nodes if isinstance(node, Exp)]
    if not links:
        return {}
    inputs, curved = likelihood.inputs, fit.program.curved
    params = fit.program.unpack(fit.mean.to(inputs.x))
    with torch.enable_grad():
        shifts: dict[Primitive, Tensor] = {
            link: inputs.x.new_zeros(len(inputs.x), requires_grad=True) for link in links
        }
        outputs = curved.outputs(params, inputs, shifts)
        adjoints = torch.autograd.grad(outputs[curved.root].sum(), [*shifts.values()])
    return {
        link: (link.rate(params[link]) * outputs[link.operands[0]]).detach().where(used != 0, 0.0)
        for link, used in zip(links, adjoints, strict=True)
    }


def _capped(program: Program, ceilings: dict[Exp, float]) -> Program:
    new: dict[Primitive, Primitive] = {}
    for node in program.nodes:
        settings = {"ceiling": ceilings[node]} if isinstance(node, Exp) and node in ceilings else {}
        operands = tuple(new[operand] for operand in node.operands)
        is_same = operands == node.operands and not settings
        new[node] = node if is_same else node.rebuilt(operands, **settings)
    return Program(new[program.root])
