"""All that a fit learned."""

from dataclasses import dataclass, field
from typing import Any

from causal_ppl.frames.fingerprints import Fingerprint
from causal_ppl.frames.schema import Schema
from causal_ppl.inference.assignment.region import Region
from causal_ppl.inference.estimation.learner import Models
from causal_ppl.inference.policy.trained_policy import TrainedPolicy


@dataclass(frozen=True)
class Fitted:
    """What `save` writes. It holds no subject's row."""

    schema: Schema
    models: Models
    region: Region | None  # where the covariates that answers read were seen together
    fingerprint: Fingerprint
    seed: int
    row_count: int
    notes: tuple[str, ...]
    summaries: dict[tuple, Any] = field(default_factory=dict)  # by name, then arguments


@dataclass(frozen=True, kw_only=True)
class FittedPolicy(Fitted):
    policy: TrainedPolicy
