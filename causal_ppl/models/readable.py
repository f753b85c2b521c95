"""Leaves that print as formulas: constants, affine sums and dose curves."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from causal_ppl.frames.features import DOSE
from causal_ppl.frames.log import Inputs, contracted
from causal_ppl.models.expressions import number
from causal_ppl.models.factors import IF_TREATED, LINE, Factor
from causal_ppl.models.primitive import Leaf, Linear, Primitive, View
from causal_ppl.models.priors import Params, Prior
from causal_ppl.models.terms import Call, Term, Terms


class Constant(Linear):
    """One learned number."""

    cost = 0.0

    def __init__(self, *, scale: float = 3.0, start: float = 0.0) -> None:
        super().__init__(scale=scale, start=start)

    def priors(self) -> dict[str, Prior]:
        return {"weight": Prior((1,), self.settings["scale"], start=self.settings["start"])}

    def features(self, inputs: Inputs) -> Tensor:
        return inputs.x.new_ones((1, *inputs.x.shape[:-1]))

    def parts(self, view: View, scale: float) -> Terms:
        return (Term(scale * float(view.values[self]["weight"])),)


class Treated(Primitive):
    """1 on treated rows and 0 on controls: the paper's `subset(v, {0})`."""

    cost = 0.0

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        return inputs.action[..., 0]

    @property
    def reads_action(self) -> bool:
        return True

    def parts(self, view: View, scale: float) -> Terms:
        return (Term(scale, (IF_TREATED,)),)


class Affine(Leaf, Linear):
    """A weighted sum of centred columns, plus a bias if asked for.

    Args:
        columns: As for `Leaf`.
        scale: A fixed prior scale. By default the marginal likelihood chooses one, and lets a few
            columns stand out from it.
        bias: Add an intercept.
    """

    cost = 1.0

    def __init__(self, *, columns: Any = None, scale: float | None = None, bias: bool = False):
        super().__init__(columns=columns, scale=scale, bias=bias)

    def priors(self) -> dict[str, Prior]:
        shape, scale = (len(self.columns) + self.settings["bias"],), self.settings["scale"]
        if scale is not None:
            return {"weight": Prior(shape, scale)}
        return {"weight": Prior(shape, 0.3, tuned=True, sparse=shape[0] > 3)}

    def features(self, inputs: Inputs) -> Tensor:
        columns = inputs.columns(self.columns).movedim(-1, 0)
        if self.settings["bias"]:
            return torch.cat([columns, columns.new_ones((1, *columns.shape[1:]))])
        return columns

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        weight, count = params["weight"], len(self.columns)
        value = inputs.project(self.columns, weight[:count])
        return value + weight[count] if self.settings["bias"] else value

    def parts(self, view: View, scale: float) -> Terms:
        rules = [(Factor(column, LINE, 0.0),) for column in self.columns] + [()]
        weights = view.values[self]["weight"].tolist()
        return tuple(Term(scale * w, rule) for w, rule in zip(weights, rules, strict=False))


class ShiftedCurve(Primitive):
    """A smooth function of the dose less its operand, so that a peak can move with the subject.

    It is flat beyond `low` and `high`, and zero on control rows.
    """

    cost = 2.0
    BUMPS = 10

    def __init__(self, *operands: Primitive, low: float, high: float, start: float = 0.0) -> None:
        super().__init__(*operands, low=low, high=high, start=start)

    def priors(self) -> dict[str, Prior]:
        return {"weight": Prior((self.BUMPS,), 0.5, tuned=True, start=self.settings["start"])}

    def bumps(self, dose: Tensor) -> Tensor:
        """Shape (bumps, ...)."""
        low, high = self.settings["low"], self.settings["high"]
        place = (dose.clamp(low, high) - low) / (high - low) * (self.BUMPS - 3) + 1
        centres = torch.arange(self.BUMPS).to(place).reshape(-1, *[1] * dose.dim())
        return torch.exp(-0.4 * (place - centres) ** 2)

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        bumps = self.bumps(inputs.action[..., 1] - sum(operands))
        return contracted(params["weight"], bumps) * inputs.action[..., 0]

    @property
    def reads_action(self) -> bool:
        return True

    def parts(self, view: View, scale: float) -> Terms:
        doses = torch.linspace(self.settings["low"], self.settings["high"], 5, dtype=torch.float64)
        values = scale * view.values[self]["weight"].cpu() @ self.bumps(doses)
        dose, size = view.names[DOSE], math.copysign(1, scale)
        pairs = zip(doses.tolist(), size * values, strict=True)
        points = ", ".join(f"{dose.value_text(d)}: {number(value)}" for d, value in pairs)
        raw = Term(dose.scale, (Factor(DOSE, LINE, -dose.center / dose.scale),))
        shifts = (term for own in self.operands for term in own.expression(view, -dose.scale))
        call = Call(("curve(", (raw, *shifts), f"; {points})"), node=id(self))
        return (Term(size, (IF_TREATED,), (call,)),)


class Curve(ShiftedCurve, Linear):
    """A smooth function of the dose between `low` and `high`; zero on control rows."""

    def features(self, inputs: Inputs) -> Tensor:
        return self.bumps(inputs.action[..., 1]) * inputs.action[..., 0]

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        curve = partial(super().compute, params)
        return inputs.of_actions(lambda action: curve(Inputs(inputs.x, action)))
