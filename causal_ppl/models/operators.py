"""Primitives that combine others: arithmetic, the gate, the exponential link and holes."""

import functools
import operator

import torch
from torch import Tensor

from causal_ppl.frames.features import TREATED
from causal_ppl.frames.log import Inputs
from causal_ppl.models.expressions import Sum, number
from causal_ppl.models.primitive import Primitive, Readable, View
from causal_ppl.models.priors import Params, Prior
from causal_ppl.models.readable import Constant, Treated


def _by_arm(view: View, *sides: Sum) -> Sum:
    """What treated rows get and, if there is a second side, what the controls get."""
    if view.treated is not None:
        return Sum.joined([*(sides[:1] if view.treated else sides[1:])])
    tests = view.names[TREATED].symbol, view.names[TREATED].negation
    arms = zip(tests, sides, strict=False)
    return Sum.joined([Sum.of(f"if {test}: ", side, conditional=True) for test, side in arms])


class Add(Readable):
    """The sum of any number of operands."""

    cost = 0.0

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        return functools.reduce(operator.add, operands) if operands else inputs.x.new_zeros(())

    def parts(self, view: View, scale: float) -> Sum:
        return Sum.joined([operand.expression(view, scale) for operand in self.operands])


class Subtract(Readable):
    """The first operand minus the second."""

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        return operands[0] - operands[1]

    def parts(self, view: View, scale: float) -> Sum:
        left, right = self.operands
        return Sum.joined([left.expression(view, scale), right.expression(view, -scale)])


class Multiply(Readable):
    """The product of two operands."""

    cost = 0.0

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        return operands[0] * operands[1]

    def parts(self, view: View, scale: float) -> Sum:
        left, right = self.operands
        if isinstance(left, Constant):
            return right.expression(view, scale * float(view.values[left]["weight"]))
        if isinstance(left, Treated):
            return _by_arm(view, right.expression(view, scale))
        factors = left.expression(view, 1.0), right.expression(view, scale)
        return Sum.of(*factors[0].as_factor, " * ", *factors[1].as_factor)


class Divide(Readable):
    """`a / (0.1 + softplus(b))`: a denominator that cannot reach zero."""

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        return operands[0] / (0.1 + torch.nn.functional.softplus(operands[1]))

    def parts(self, view: View, scale: float) -> Sum:
        top, bottom = self.operands
        denominator = " / (0.1 + softplus(", bottom.expression(view, 1.0), "))"
        return Sum.of(*top.expression(view, scale).as_factor, *denominator)


class IfThenElse(Readable):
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

    def parts(self, view: View, scale: float) -> Sum:
        condition = self.operands[0]
        then, otherwise = (operand.expression(view, scale) for operand in self.operands[1:])
        if isinstance(condition, Treated):
            return _by_arm(view, then, otherwise)
        if self.is_sigmoid:
            gate = condition.expression(view, self.settings["beta"])
            return Sum.of(*then.as_factor, " * sigmoid(", gate, ")")
        test = condition.expression(view, 1.0)
        return Sum.of("if ", test, " > 0: ", then, " else: ", otherwise, conditional=True)


class Exp(Readable):
    """`(exp(k u) - 1) / k` with a learned rate k, so it passes smoothly through linear.

    It levels off where `k u` passes the setting `ceiling`, which a fit takes from its rows.
    """

    cost = 3.0
    LARGEST_EXPONENT = 8.0

    def priors(self) -> dict[str, Prior]:
        return {"rate": Prior(scale=1.5, start=0.1)}

    @property
    def ceiling(self) -> float:
        return self.settings.get("ceiling", self.LARGEST_EXPONENT)

    def rate(self, params: Params) -> Tensor:
        """Kept away from zero, since it divides."""
        return torch.where(params["rate"].abs() < 1e-3, 1e-3, params["rate"])

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        rate = self.rate(params)
        return torch.expm1((rate * operands[0]).clamp(max=self.ceiling)) / rate

    def parts(self, view: View, scale: float) -> Sum:
        rate = float(self.rate(view.values[self]))
        index = self.operands[0].expression(view, rate)
        return Sum.of(f"{number(scale / rate)} * expm1(", index, ")")


class Hole(Primitive):
    """A part still to be chosen. Its operand is the network that stands in for it."""

    cost = 0.0

    def __init__(self, *operands: Primitive, role: str, depth: int = 0) -> None:
        super().__init__(*operands, role=role, depth=depth)

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        return operands[0]

    def describe(self, view: View, scale: float) -> str:
        return "?"
