"""Primitives that combine others: arithmetic, the gate, the exponential link and holes."""

import functools
import operator

import torch
from torch import Tensor

from causal_ppl.frames.log import Inputs
from causal_ppl.models.expressions import number
from causal_ppl.models.factors import IF_CONTROL
from causal_ppl.models.primitive import Primitive, View
from causal_ppl.models.priors import Params, Prior
from causal_ppl.models.readable import Treated
from causal_ppl.models.terms import Call, Term, Terms, scaled, times


class Add(Primitive):
    """The sum of any number of operands."""

    cost = 0.0

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        return functools.reduce(operator.add, operands) if operands else inputs.x.new_zeros(())

    def parts(self, view: View, scale: float) -> Terms:
        return tuple(term for operand in self.operands for term in operand.expression(view, scale))


class Subtract(Primitive):
    """The first operand minus the second."""

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        return operands[0] - operands[1]

    def parts(self, view: View, scale: float) -> Terms:
        left, right = self.operands
        return left.expression(view, scale) + right.expression(view, -scale)


class Multiply(Primitive):
    """The product of two operands."""

    cost = 0.0

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        return operands[0] * operands[1]

    def parts(self, view: View, scale: float) -> Terms:
        left, right = self.operands
        return times(left.expression(view, 1.0), right.expression(view, scale))


class Divide(Primitive):
    """`a / (0.1 + softplus(b))`: a denominator that cannot reach zero."""

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        return operands[0] / (0.1 + torch.nn.functional.softplus(operands[1]))

    def parts(self, view: View, scale: float) -> Terms:
        top, bottom = self.operands
        inverse = Call(("1 / (0.1 + softplus(", bottom.expression(view, 1.0), "))"))
        return times(top.expression(view, scale), (Term(1.0, (), (inverse,)),))


class IfThenElse(Primitive):
    """`sigmoid(β c) a + (1 - sigmoid(β c)) b`. It hardens as β grows; `beta=None` is hard."""

    def __init__(self, *operands: Primitive, beta: float | None = 4.0) -> None:
        super().__init__(*operands, beta=None if isinstance(operands[0], Treated) else beta)

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        condition, then, otherwise = operands
        beta = self.settings["beta"]
        gate = (condition > 0).to(then) if beta is None else torch.sigmoid(beta * condition)
        return gate * then + (1 - gate) * otherwise

    def parts(self, view: View, scale: float) -> Terms:
        condition = self.operands[0]
        then, otherwise = (operand.expression(view, scale) for operand in self.operands[1:])
        if isinstance(condition, Treated):
            treated, untreated = condition.expression(view, 1.0), (Term(1.0, (IF_CONTROL,)),)
            return times(treated, then) + times(untreated, otherwise)
        beta = self.settings["beta"]
        index = condition.expression(view, beta or 1.0)
        gate = Call.of("sigmoid", index) if beta else Call(("(", index, " > 0)"))
        return otherwise + times(then + scaled(otherwise, -1), (Term(1.0, (), (gate,)),))


class Exp(Primitive):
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

    def parts(self, view: View, scale: float) -> Terms:
        rate = float(self.rate(view.values[self]))
        note = f"Exponents count as at most {number(self.ceiling)}."
        call = Call.of("expm1", self.operands[0].expression(view, rate), id(self), note)
        return (Term(scale / rate, (), (call,)),)


class Hole(Primitive):
    """A part still to be chosen. Its operand is the network that stands in for it."""

    cost = 0.0

    def __init__(self, *operands: Primitive, role: str, depth: int = 0) -> None:
        super().__init__(*operands, role=role, depth=depth)

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        return operands[0]

    def describe(self, view: View, scale: float) -> str:
        return "?"
