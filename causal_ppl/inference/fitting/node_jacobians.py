"""Each row's derivative of one node in its own parameters, shaped (*parameter, rows)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from causal_ppl.frames.log import Inputs
from causal_ppl.models.networks import Kernel, Match, Subset
from causal_ppl.models.operators import Exp
from causal_ppl.models.primitive import Linear, Primitive
from causal_ppl.models.priors import Params


def node_jacobian(
    node: Primitive, params: Params, inputs: Inputs, operands: list[Tensor]
) -> Params:
    if isinstance(node, Linear):
        return {"weight": node.features(inputs)}
    # By exact type, since a subclass may compute something else.
    return _BY_HAND.get(type(node), _by_autograd)(node, params, inputs, operands)


def _by_autograd(node: Primitive, params: Params, inputs: Inputs, operands: list[Tensor]) -> Params:
    """Each row gets its own view of the parameters, so one backward pass keeps the rows apart."""
    with torch.enable_grad():
        views = {
            key: value.expand(len(inputs.x), *value.shape).requires_grad_()
            for key, value in params.items()
        }
        total = torch.vmap(node.compute)(views, inputs, *operands).sum()
        found = torch.autograd.grad(total, [*views.values()], materialize_grads=True)
    return {key: gradient.movedim(0, -1) for key, gradient in zip(views, found, strict=True)}


def _of_subset(node: Subset, params: Params, inputs: Inputs, operands: list[Tensor]) -> Params:
    hidden = node.layer(params, inputs, *operands)
    adjoint = params["output"][:, None] * (1 - hidden**2)
    found = {"output": hidden, "bias": adjoint}
    if node.columns:
        columns = node.steepened(inputs.columns(node.columns).T)
        found["input"] = columns.contiguous()[:, None] * adjoint
    if operands:
        found["operand"] = torch.stack(operands)[:, None] * adjoint
    return found


def _of_kernel(node: Kernel, params: Params, inputs: Inputs, operands: list[Tensor]) -> Params:
    columns, frequencies = inputs.columns(node.columns).T, node.frequencies.to(inputs.x)
    angle = frequencies.T * params["rate"] @ columns
    waves = torch.stack([angle.cos(), angle.sin()]) / node.WAVES**0.5
    even, odd = params["weight"][..., None]
    return {"weight": waves, "rate": frequencies @ (odd * waves[0] - even * waves[1]) * columns}


def _of_match(node: Match, params: Params, inputs: Inputs, operands: list[Tensor]) -> Params:
    sides = node.sides
    return {
        own: inputs.columns(sides[own]).T.contiguous()[:, None]
        * inputs.project(sides[other], params[other])
        for own, other in (("subject", "candidate"), ("candidate", "subject"))
    }


def _of_exp(node: Exp, params: Params, inputs: Inputs, operands: list[Tensor]) -> Params:
    rate = node.rate(params)
    value, exponent = node.compute(params, inputs, *operands), rate * operands[0]
    growth = operands[0] * (rate * value + 1) * (exponent <= node.ceiling)
    return {"rate": (growth - value) * ((rate == params["rate"]) / rate)}


# The search trains these most. `python -m benchmarks.derivatives` times them against autograd.
_BY_HAND: dict[type, Callable[[Any, Params, Inputs, list[Tensor]], Params]] = {
    Subset: _of_subset,
    Kernel: _of_kernel,
    Match: _of_match,
    Exp: _of_exp,
}
