"""Leaves that print as formulas: constants, affine sums and dose curves."""

from typing import Any

import torch
from torch import Tensor

from causal_ppl.frames.features import DOSE, TREATED
from causal_ppl.frames.log import Inputs, contracted
from causal_ppl.models.expressions import Part, Sum, bracketed, number
from causal_ppl.models.primitive import Leaf, Linear, Primitive, Readable, View
from causal_ppl.models.priors import Params, Prior


class Constant(Readable, Linear):
    """One learned number."""

    cost = 0.0

    def __init__(self, *, scale: float = 3.0, start: float = 0.0) -> None:
        super().__init__(scale=scale, start=start)

    def priors(self) -> dict[str, Prior]:
        return {"weight": Prior((1,), self.settings["scale"], start=self.settings["start"])}

    def features(self, inputs: Inputs) -> Tensor:
        return inputs.x.new_ones((1, *inputs.x.shape[:-1]))

    def parts(self, view: View, scale: float) -> Sum:
        return Sum(scale * float(view.values[self]["weight"]))


class Treated(Readable):
    """1 on treated rows and 0 on controls: the paper's `subset(v, {0})`."""

    cost = 0.0

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        return inputs.action[..., 0]

    @property
    def reads_action(self) -> bool:
        return True

    def parts(self, view: View, scale: float) -> Sum:
        if view.treated is not None:
            return Sum(scale * view.treated)
        name = view.names[TREATED].symbol
        return Sum.of(name if scale == 1 else f"{number(scale)} * ({name})")


class Affine(Readable, Leaf, Linear):
    """A weighted sum of centred columns, plus a bias if asked for.

    Args:
        columns: As for `Leaf`.
        scale: A fixed prior scale. By default the marginal likelihood chooses one, and lets a few
            columns stand out from it.
        bias: Add an intercept.
    """

    cost = 1.0
    MOST_SHOWN = 8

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

    def parts(self, view: View, scale: float) -> Sum:
        """The constant, and the slopes in order of size, with the slight ones summed up."""
        weights = view.values[self]["weight"]
        constant = float(weights[-1]) if self.settings["bias"] else 0.0
        slopes, adjusts = [], False
        for column, weight in zip(self.columns, weights.tolist(), strict=False):
            feature = view.names[column]
            if column == TREATED and view.treated is not None:
                constant += weight * view.treated
            elif column >= len(view.names.covariates):
                adjusts = True
            elif feature.kind == "flag":
                constant -= weight * feature.center
                name = bracketed(feature.symbol)
                slopes.append((abs(weight) / 2, f"{number(scale * weight)} * {name}"))
            else:
                name = bracketed(feature.offset_text(0))
                slopes.append((abs(weight), f"{number(scale * weight / feature.scale)} * {name}"))
        slopes.sort(reverse=True)
        shown = [text for _, text in slopes]
        if self.settings["scale"] is None:
            kept = sum(size >= 0.1 * slopes[0][0] for size, _ in slopes[: self.MOST_SHOWN])
            if len(slopes) - kept > 1:
                shown[kept:] = [f"({len(slopes) - kept} smaller slopes)"]
        shown += ["(propensity adjustment)"] * adjusts
        return Sum(scale * constant, tuple(Part((text,)) for text in shown))


class ShiftedCurve(Readable):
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

    def parts(self, view: View, scale: float) -> Sum:
        doses = torch.linspace(self.settings["low"], self.settings["high"], 5, dtype=torch.float64)
        values, dose = (
            scale * view.values[self]["weight"].cpu() @ self.bumps(doses),
            view.names[DOSE],
        )
        pairs = zip(doses.tolist(), values, strict=True)
        points = ", ".join(f"{dose.value_text(d)}: {number(value)}" for d, value in pairs)
        shifts = [operand.expression(view, -dose.scale) for operand in self.operands]
        argument = Sum.joined([Sum.of(dose.symbol), *shifts])
        return Sum.of("curve(", argument, f"; {points})")


class Curve(ShiftedCurve, Linear):
    """A smooth function of the dose between `low` and `high`; zero on control rows."""

    def features(self, inputs: Inputs) -> Tensor:
        return self.bumps(inputs.action[..., 1]) * inputs.action[..., 0]
