"""The doses that each kind of subject was ever given."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from causal_ppl.frames.anonymity import outer_bounds
from causal_ppl.frames.log import Log

RANGE_LEVELS = 12
EXPECTED_BEYOND = 12  # an end counts only if chance would have put this many doses beyond it


@dataclass(frozen=True)
class DoseRanges:
    """For each level of a discrete column, the range of logged doses, where it is narrower."""

    column: Tensor  # into the covariates followed by the option's number
    level: Tensor
    low: Tensor
    high: Tensor

    @classmethod
    def learn(cls, log: Log) -> DoseRanges:
        found = []
        ordered, table = log.dose.sort().values, torch.column_stack([log.x, log.option])
        for column, values in enumerate(table.T):
            levels = values[:2_000].unique()
            if column == log.x.shape[1]:
                levels = (torch.bincount(log.option) > EXPECTED_BEYOND).nonzero()[:, 0].to(values)
            for level in levels if len(levels) <= RANGE_LEVELS or column == log.x.shape[1] else []:
                doses = log.dose[values == level].sort().values
                low, high = doses[0], doses[-1]
                below = torch.searchsorted(ordered, low)
                above = len(ordered) - torch.searchsorted(ordered, high, right=True)
                tight = [
                    int(beyond) * len(doses) > EXPECTED_BEYOND * len(ordered)
                    for beyond in (below, above)
                ]
                if any(tight):
                    ends = np.where(tight, outer_bounds(doses.cpu().numpy()), [-np.inf, np.inf])
                    found.append([column, float(level), *ends])
        columns = torch.tensor(found, dtype=torch.float64).reshape(-1, 4).T
        return cls(columns[0].long(), columns[1].float(), columns[2].clone(), columns[3].clone())

    def allows(self, x: Tensor, option: Tensor, doses: Tensor) -> Tensor:
        """Shape (rows, options, doses), for `option` and `doses` with a row each or one in all."""
        allowed = torch.ones((), dtype=torch.bool, device=x.device)
        if not len(self.column):
            return allowed
        on_option, level = self.column == x.shape[1], self.level.to(x.device)
        subject = x[:, None, self.column[~on_option]].float() == level[~on_option]
        for applies, side in (
            (subject, ~on_option),
            (option[..., None] == level[on_option], on_option),
        ):
            if side.any():
                low = self.low[side].to(doses).where(applies, -torch.inf).amax(-1, keepdim=True)
                high = self.high[side].to(doses).where(applies, torch.inf).amin(-1, keepdim=True)
                allowed = allowed & (doses[:, None] >= low - 1e-9) & (doses[:, None] <= high + 1e-9)
        return allowed
