"""A program's values, Jacobian, gradient and Gauss-Newton curvature over many rows."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from causal_ppl.frames.log import Inputs
from causal_ppl.inference.fitting.node_jacobians import node_jacobian
from causal_ppl.models.families import Noise
from causal_ppl.models.likelihood import Likelihood
from causal_ppl.models.primitive import Primitive, Values
from causal_ppl.models.program import Program


def width(program: Program) -> int:
    """Roughly how many numbers a forward pass holds per row."""
    return 32 + 2 * len(program.rules)


def values(program: Program, flat: Tensor, likelihood: Likelihood) -> Tensor:
    params = program.unpack(flat.to(likelihood.log.dtype))
    parts = [program.compute(params, inputs) for _, inputs in likelihood.batches(width(program))]
    return torch.cat(parts).double() + likelihood.offset


def linear_jacobian(program: Program, inputs: Inputs) -> Tensor:
    """The part of `jacobian` that is the same for any parameters."""
    result = inputs.x.new_zeros(program.size, len(inputs.x))
    for linear, gated in program.linear_parts:
        features = linear.features(inputs)
        block = result[program.spans[linear, "weight"]]
        block.add_(features * inputs.action[:, 0] if gated else features)
    return result


def jacobian(
    program: Program, flat: Tensor, inputs: Inputs, linear: Tensor | None = None
) -> Tensor:
    """Each row's derivative in each parameter, shaped (parameters, rows)."""
    result = linear_jacobian(program, inputs) if linear is None else linear.clone()
    if program.is_linear or not len(inputs.x):
        return result
    params = program.unpack(flat.to(result))
    for node, adjoint, given in _adjoints(program.trained, params, inputs):
        for key, gradient in node_jacobian(node, params[node], inputs, given).items():
            block = result[program.spans[node, key]]
            block.addcmul_(gradient.reshape(block.shape), adjoint)
    return result


def _adjoints(
    program: Program, params: Values, inputs: Inputs
) -> Iterator[tuple[Primitive, Tensor, list[Tensor]]]:
    """Each node with parameters, each row's derivative in its value, and its operands' values."""
    rows, like = len(inputs.x), inputs.x
    if program.leaves is not None:
        for node, gated in program.leaves:
            yield node, inputs.action[:, 0] if gated else like.new_ones(()), []
        return
    # Rows are independent, so one backward pass serves them all.
    taps = {site.node: like.new_zeros(rows, requires_grad=True) for site in program.sites}
    with torch.enable_grad():
        outputs = program.outputs(params, inputs, taps)
        total = outputs[program.root].sum()
        adjoints = torch.autograd.grad(total, [*taps.values()], materialize_grads=True)
    for node, adjoint in zip(taps, adjoints, strict=True):
        yield node, adjoint, [outputs[operand].detach().expand(rows) for operand in node.operands]


def gradient(program: Program, flat: Tensor, likelihood: Likelihood, score: Tensor) -> Tensor:
    """The log likelihood's gradient, by a backward pass instead of a Jacobian."""
    total = torch.zeros_like(flat)
    with torch.enable_grad():
        leaf = flat.to(likelihood.log.dtype).clone().requires_grad_()
        for rows, inputs in likelihood.batches(width(program)):
            value = program.compute(program.unpack(leaf), inputs)
            total += torch.autograd.grad(value @ score[rows].to(value), leaf)[0]
    return total


def normal_equations(
    blocks: Iterable[tuple[slice, Tensor]], likelihood: Likelihood, value: Tensor, noise: Noise
) -> tuple[Tensor, Tensor]:
    """The log likelihood's gradient and curvature, from blocks of a Jacobian, which it uses up."""
    score, information = likelihood.score(value, noise)
    root, cluster = information.sqrt(), likelihood.log.cluster
    gradient = curvature = value.new_zeros(())
    sums = None
    for rows, block in blocks:
        gradient = gradient + block @ score[rows].to(block)
        block *= root[rows].to(block)
        curvature = curvature + _gram(block).double()
        if cluster is not None:
            if sums is None:
                sums = block.new_zeros(len(block), int(cluster.max()) + 1)
            sums.index_add_(1, cluster[rows], block * root[rows].to(block))
    # Rounding must not make the curvature indefinite.
    curvature.diagonal().mul_(1 + 256 * torch.finfo(block.dtype).eps + 1e-11)
    if sums is not None:
        shared = sums.double() * likelihood.cluster_precision(information, noise).rsqrt()
        curvature -= shared @ shared.T
    return gradient.double(), curvature


def factorised(curvature: Tensor, precision: Tensor) -> Tensor:
    """The Cholesky factor of curvature plus prior, raising the curvature's diagonal if need be.

    With many collinear columns and almost no noise, rounding can outweigh the usual margin.
    """
    for boost in (1e-4, 1e-3, 1e-2):
        factor, failed = torch.linalg.cholesky_ex(curvature + precision.diag())
        if not failed:
            return factor
        curvature.diagonal().mul_(1 + boost)
    return torch.linalg.cholesky(curvature + precision.diag())


def _gram(block: Tensor) -> Tensor:
    """`block @ block.T`, skipping most of the half that symmetry gives."""
    size, step = len(block), 96
    if size <= step:
        return block @ block.T
    gram = block.new_empty(size, size)
    for start in range(0, size, step):
        strip = block[start : start + step] @ block[start:].T
        gram[start:, start : start + step] = strip.T
        gram[start : start + step, start:] = strip
    return gram


def expansion(
    program: Program, flat: Tensor, likelihood: Likelihood, value: Tensor, noise: Noise
) -> tuple[Tensor, Tensor]:
    """`normal_equations` of a program, in chunks."""
    batches = likelihood.batches(program.size)
    blocks = ((rows, jacobian(program, flat, inputs)) for rows, inputs in batches)
    return normal_equations(blocks, likelihood, value, noise)
