"""Checks that a log can answer a causal question at all."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from causal_ppl.frames.log import Log
from causal_ppl.runtime import warn

if TYPE_CHECKING:
    from causal_ppl.frames.schema import Schema

FEW_CLUSTERS = 20
FEW_EVENTS = 10
CHECKED_ROWS = 50_000


def check_log(log: Log, schema: "Schema") -> None:
    _check_clusters(log, schema)
    _check_outcomes(log, schema)
    sample = log[:: max(1, len(log) // CHECKED_ROWS)]
    _refuse_copies(sample, schema)
    if schema.actions.arms and 0 < sample.treated.sum() < len(sample):
        _refuse_separation(sample, schema)


def _arm_of(log: Log, schema: "Schema") -> torch.Tensor:
    return log.option if schema.actions.candidate is None else log.treated.long()


def _check_clusters(log: Log, schema: "Schema") -> None:
    if log.cluster is None:
        return
    name, arm, arms = schema.roles.cluster, _arm_of(log, schema), schema.actions.arms
    labelled = enumerate(arms.labels) if arms else [(1, "treated")]
    counts = {label: len(log.cluster[arm == i].unique()) for i, label in labelled}
    census = ", ".join(f"{label!r} in {count}" for label, count in counts.items())
    if min(counts.values()) < 2:
        raise ValueError(
            f"An arm is confined to one cluster of {name!r} ({census}), so its effect cannot be "
            "told from that cluster's. Add clusters, or cluster on a finer unit."
        )
    if int(log.cluster.max()) + 1 < FEW_CLUSTERS:
        warn(
            f"There are only {int(log.cluster.max()) + 1} clusters of {name!r} ({census}). "
            "Intervals are widened for that, but remain rough; more clusters would help."
        )


def _check_outcomes(log: Log, schema: "Schema") -> None:
    for name, y in zip(schema.roles.outcomes, log.y.T, strict=True):
        if y.min() == y.max():
            raise ValueError(
                f"Column {name!r} (outcome) is always {float(y[0]):g}, so nothing can affect it. "
                "Choose an outcome that varies."
            )
        usual = y != y.median()
        arm = _arm_of(log, schema)
        events = torch.bincount(arm, usual.double())[torch.bincount(arm) > 0]
        # A cost that no control incurs is by design, not a shortage of events.
        fewest = int(events[1:].min() if events[0] == 0 and len(events) > 1 else events.min())
        if usual.double().mean() < 0.25 and fewest < FEW_EVENTS:
            warn(
                f"Column {name!r} has only {fewest} events in one arm, too few for a sound "
                "interval. Collect more rows, or use a commoner outcome."
            )


def _refuse_copies(log: Log, schema: "Schema") -> None:
    """A covariate that is the treatment or an outcome, in any units."""
    targets = dict(zip(schema.roles.outcomes, log.y.T, strict=True))
    if schema.actions.doses:
        targets[schema.roles.dose] = log.dose
    x = torch.nn.functional.normalize(log.x.double() - log.x.double().mean(0), dim=0)
    for name, values in targets.items():
        centred = values - values.mean()
        same = ((centred / centred.norm()) @ x).abs() > 1 - 1e-6
        if same.any():
            source = schema.covariates.features[int(same.nonzero()[0])].source
            raise ValueError(
                f"Covariate {source!r} equals {name!r}, up to its units. Covariates must be known "
                "before treatment: remove it."
            )


def _refuse_separation(log: Log, schema: "Schema") -> None:
    treated, control = log.x[log.treated], log.x[~log.treated]
    apart = (treated.amin(0) > control.amax(0)) | (treated.amax(0) < control.amin(0))
    if apart.any():
        source = schema.covariates.features[int(np.flatnonzero(apart)[0])].source
        raise no_overlap(source, schema.roles.treatment)


def no_overlap(covariate: object, treatment: object) -> ValueError:
    return ValueError(
        f"There is no overlap: covariate {covariate!r} determines {treatment!r}, so no treated row "
        "has a comparable control. Remove it if it is a copy or a result of the treatment; "
        "otherwise these rows cannot show the effect."
    )
