"""Primitives that combine others: arithmetic, the gate, the exponential link and holes."""

import functools
import operator

import torch
from torch import Tensor

from causal_ppl.frames.log import Inputs
from causal_ppl.models.primitive import Params, Primitive, Prior, View, bracketed, number, total
from causal_ppl.models.readable import Constant, Treated


class Add(Primitive):
    """The sum of any number of operands."""

    cost = 0.0

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        return functools.reduce(operator.add, operands) if operands else inputs.x.new_zeros(())

    def describe(self, view: View, scale: float) -> str:
        return total([operand.describe(view, scale) for operand in self.operands])


class Subtract(Primitive):
    """The first operand minus the second."""

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        return operands[0] - operands[1]

    def describe(self, view: View, scale: float) -> str:
        left, right = self.operands
        return total([left.describe(view, scale), right.describe(view, -scale)])


class Multiply(Primitive):
    """The product of two operands."""

    cost = 0.0

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        return operands[0] * operands[1]

    def describe(self, view: View, scale: float) -> str:
        left, right = self.operands
        if isinstance(left, Constant):
            return right.describe(view, scale * float(view.values[left]["weight"]))
        if isinstance(left, Treated) and view.treated is not None:
            return right.describe(view, scale) if view.treated else "0"
        return f"{bracketed(left.describe(view, 1.0))} * {bracketed(right.describe(view, scale))}"


class Divide(Primitive):
    """`a / (0.1 + softplus(b))`: a denominator that cannot reach zero."""

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        return operands[0] / (0.1 + torch.nn.functional.softplus(operands[1]))

    def describe(self, view: View, scale: float) -> str:
        top, bottom = self.operands[0].describe(view, scale), self.operands[1].describe(view, 1.0)
        return f"{bracketed(top)} / (0.1 + softplus({bottom}))"


class IfThenElse(Primitive):
    """`sigmoid(β c) a + (1 - sigmoid(β c)) b`. It hardens as β grows; `beta=None` is hard."""

    def __init__(self, *operands: Primitive, beta: float | None = 4.0) -> None:
        super().__init__(*operands, beta=None if isinstance(operands[0], Treated) else beta)

    @property
    def is_sigmoid(self) -> bool:
        """Whether it is a smooth gate with nothing on its other side."""
        otherwise = self.operands[2]
        return bool(self.settings["beta"]) and isinstance(otherwise, Add) and not otherwise.operands

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        condition, then, otherwise = operands
        beta = self.settings["beta"]
        gate = (condition > 0).to(then) if beta is None else torch.sigmoid(beta * condition)
        return gate * then + (1 - gate) * otherwise

    def describe(self, view: View, scale: float) -> str:
        condition, then, otherwise = self.operands
        on_arm = isinstance(condition, Treated)
        if on_arm and view.treated is not None:
            return (then if view.treated else otherwise).describe(view, scale)
        if self.is_sigmoid:
            gate = condition.describe(view, self.settings["beta"])
            return f"{bracketed(then.describe(view, scale))} * sigmoid({gate})"
        test = condition.describe(view, 1.0) + ("" if on_arm else " > 0")
        return f"(if {test}: {then.describe(view, scale)} else: {otherwise.describe(view, scale)})"


class Exp(Primitive):
    """`(exp(k u) - 1) / k` with a learned rate k, so it passes smoothly through linear."""

    cost = 3.0
    LARGEST_EXPONENT = 8.0

    def priors(self) -> dict[str, Prior]:
        return {"rate": Prior(scale=1.5, start=0.1)}

    def rate(self, params: Params) -> Tensor:
        """Kept away from zero, since it divides."""
        return torch.where(params["rate"].abs() < 1e-3, 1e-3, params["rate"])

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        rate = self.rate(params)
        return torch.expm1((rate * operands[0]).clamp(max=self.LARGEST_EXPONENT)) / rate

    def describe(self, view: View, scale: float) -> str:
        rate = float(self.rate(view.values[self]))
        return f"{number(scale / rate)} * expm1({self.operands[0].describe(view, rate)})"


class Hole(Primitive):
    """A part still to be chosen. Its operand is the network that stands in for it."""

    cost = 0.0

    def __init__(self, *operands: Primitive, role: str, depth: int = 0) -> None:
        super().__init__(*operands, role=role, depth=depth)

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        return operands[0]

    def describe(self, view: View, scale: float) -> str:
        return "?"
