"""Actions under which an outcome is zero by construction, as a cost is when nothing is done."""

from dataclasses import dataclass

import torch
from torch import Tensor

from causal_ppl.frames.limits import MAX_ARMS
from causal_ppl.frames.log import Inputs, Log

MISSED_EVENTS = 7.0  # expected of some rows; that they show none is then a chance of 1 in 1,000
NOTHING = -1_000.0  # a value whose mean is zero under a log or a logit link


@dataclass(frozen=True)
class Zeros:
    """Rows of the table of options, and maybe the lowest dose."""

    options: Tensor
    dose: float | None = None

    @classmethod
    def of(cls, log: Log, y: Tensor) -> Zeros:
        """The control if it is always zero, and any arm or lowest dose that is clearly so."""
        events = (y != 0).double()
        rate = float(events[log.treated].mean())

        def is_zero(rows: Tensor) -> bool:
            return rate * int(rows.sum()) >= MISSED_EVENTS and not events[rows].any()

        options = [0] if not (log.treated.all() or events[~log.treated].any()) else []
        if len(log.options) <= MAX_ARMS + 1:
            options += [k for k in range(1, len(log.options)) if is_zero(log.option == k)]
        lowest = float(log.dose[log.treated].min())
        is_free = is_zero(log.treated & (log.dose == lowest))
        return cls(log.options[options].cpu(), lowest if is_free else None)

    def hold(self, action: Tensor) -> Tensor:
        """For action columns of any leading shape."""
        differs = action[..., None, :] != self.options.to(action)
        differs[..., 1] = False
        found = (~differs.any(-1)).any(-1)
        if self.dose is None:
            return found
        return found | torch.isclose(action[..., 1], action.new_tensor(self.dose))

    def imposed(self, value: Tensor, inputs: Inputs) -> Tensor:
        return value.masked_fill(inputs.of_actions(self.hold), NOTHING)
