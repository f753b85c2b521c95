"""The two-tower network: subjects on one side, candidates and doses on the other."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import silu

from causal_ppl.frames.log import Inputs, inner
from causal_ppl.models.primitive import Primitive
from causal_ppl.models.priors import Params, Prior

RANK, GATE_RANK, ACTION_UNITS = 20, 12, 32
WEIGHT_SCALE = 0.5  # the prior's sd beyond the first layer, whose prior is a lasso in training
DOSE_KNOTS = (-1.5, -0.9, -0.3, 0.3, 0.9, 1.5)  # in standard deviations


def layer(inputs: int, units: int, gain: float = 1.0, scale: float = 1.0) -> Prior:
    """The weights of a dense layer, with its biases first."""
    return Prior((1 + inputs, units), scale, jitter=gain * (1 + inputs) ** -0.5)


def dense(signal: Tensor, weight: Tensor) -> Tensor:
    """A stack of weights gives a stack of results."""
    bias, slopes = weight.split([1, weight.shape[-2] - 1], -2)
    return (signal @ slopes).add_(bias)


class TwoTowers(Primitive):
    """b(x) + T · ⟨φ(x), ψ(a)⟩ · 2σ⟨φ'(x), ψ'(a)⟩, for an action a: a candidate and a dose.

    Subjects cross actions in two matrix products. The second is a gate, as when a good match
    pays only above some dose, which a sum of products would need many more terms to express.

    Args:
        subject: How many of the leading columns of `inputs.x` it reads.
        action: How many columns describe an action.
        units: The width of the subject tower's two hidden layers.
    """

    def __init__(self, *, subject: int, action: int, units: int) -> None:
        super().__init__(subject=subject, action=action, units=units)

    def priors(self) -> dict[str, Prior]:
        subject, action, units = (self.settings[key] for key in ("subject", "action", "units"))
        described = action + len(DOSE_KNOTS)
        return {
            "input": layer(subject, units),
            "hidden": layer(units, units, 1.0, WEIGHT_SCALE),
            "output": layer(units, 1 + RANK + GATE_RANK, 0.3, WEIGHT_SCALE),
            "action": layer(described, ACTION_UNITS, 2.0, WEIGHT_SCALE),
            "action_output": layer(described + ACTION_UNITS, RANK + GATE_RANK, 0.5, WEIGHT_SCALE),
        }

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        x = inputs.x[..., : self.settings["subject"]]
        own = dense(
            silu(dense(silu(dense(x, params["input"])), params["hidden"])), params["output"]
        )
        other = inputs.of_actions(partial(self._action_tower, params))
        level, *halves = own.split([1, RANK, GATE_RANK], -1)
        size, gate = map(inner, halves, other.split([RANK, GATE_RANK], -1), strict=True)
        return torch.addcmul(level[..., 0], size, gate.sigmoid(), value=2)

    def _action_tower(self, params: Params, action: Tensor) -> Tensor:
        steps = torch.tanh(2 * (action[..., 1:2] - action.new_tensor(DOSE_KNOTS))) / 2
        described = torch.cat([action, steps], -1)
        hidden = torch.cat([described, silu(dense(described, params["action"]))], -1)
        return dense(hidden, params["action_output"]) * action[..., :1]

    @property
    def reads_action(self) -> bool:
        return True
