"""Taking steps and kinks out of a model's dose curve, unless unseen rows bear them out.

Balancing weights see only smooth errors, so a false step would go whole into a contrast of two
doses that lie on either side of it.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from causal_ppl.frames.doses import Doses
from causal_ppl.frames.log import Log
from causal_ppl.inference.assignment import action_features

SMOOTH_WAVES = 8
CLEAR = 3.0  # standard errors, beyond which the finest detail starts to be believed


@dataclass(frozen=True)
class Roughness:
    doses: Doses
    trend: np.ndarray  # the curve's weights on the smooth features
    shrinkage: np.ndarray  # for each outcome, the share of the rest that is taken out

    @classmethod
    def of(cls, doses: Doses, log: Log, curve: Tensor, residual: Tensor) -> Roughness:
        """`curve` is what the model predicts at each logged dose for one typical subject."""
        log, curve, residual = log[log.treated], curve[log.treated], residual[log.treated]
        values, fine = curve.cpu().numpy(), action_features.absolute(doses, log)
        trend = np.linalg.lstsq(_smooth(doses, log), values, rcond=1e-5)[0]
        finest = values - fine @ np.linalg.lstsq(fine, values, rcond=1e-6)[0]
        evidence = finest * (finest + residual.cpu().numpy())
        size = evidence.sum(0) / np.sqrt(np.square(evidence).sum(0)).clip(1e-300)
        return cls(doses, trend, (CLEAR / size.clip(CLEAR)) ** 2)

    def at(self, log: Log, curve: Tensor) -> Tensor:
        rough = (curve.cpu().numpy() - _smooth(self.doses, log) @ self.trend) * self.shrinkage
        return curve.new_tensor(rough) * log.treated[:, None]


def _smooth(doses: Doses, log: Log) -> np.ndarray:
    waves = action_features.coarse(doses, log)[:, :SMOOTH_WAVES]
    return np.column_stack([waves, action_features.point_masses(doses, log)])
