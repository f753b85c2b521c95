"""Checks that a log can answer a causal question at all."""

import numpy as np
import torch
from torch.nn.functional import normalize

from causal_ppl.frames.covariates import fences
from causal_ppl.frames.limits import MIN_ARM_ROWS, MIN_ROWS
from causal_ppl.frames.log import Log
from causal_ppl.frames.schema import Schema
from causal_ppl.runtime import chunks, warn

FEW_CLUSTERS = 20
FEW_EVENTS = 10


def check_log(log: Log, schema: Schema) -> None:
    _check_clusters(log, schema)
    _check_outcomes(log, schema)
    _refuse_copies(log, schema)
    if schema.actions.arms:
        _refuse_separation(log, schema)


def _arm_of(log: Log, schema: Schema) -> torch.Tensor:
    return log.option if schema.actions.candidate is None else log.treated.long()


def _by_arm(arm: torch.Tensor, schema: Schema) -> dict[str, np.ndarray]:
    """Each arm's rows, under words that can follow a noun."""
    arms = schema.actions.arms
    if arms is None:
        return {"": np.ones(len(arm), dtype=bool)}
    labels = enumerate(arms.labels)
    return {f" with {arms.source!r} = {label!r}": (arm == k).numpy() for k, label in labels}


def _check_clusters(log: Log, schema: Schema) -> None:
    if log.cluster is None:
        return
    name, arm, arms = schema.roles.cluster, _arm_of(log, schema), schema.actions.arms
    labelled = enumerate(arms.labels) if arms else [(1, "treated")]
    counts = {label: len(log.cluster[arm == i].unique()) for i, label in labelled}
    census = ", ".join(f"{label!r} in {count}" for label, count in counts.items())
    if min(counts.values()) < 2:
        raise ValueError(
            f"An arm is confined to one cluster of {name!r} ({census}), so its effect cannot be "
            "separated from that cluster's. Add clusters, or cluster on a finer unit."
        )
    if int(log.cluster.max()) + 1 < FEW_CLUSTERS:
        warn(
            f"There are only {int(log.cluster.max()) + 1} clusters of {name!r} ({census}). "
            "Intervals are widened for that, but remain rough; more clusters would help."
        )


def _check_outcomes(log: Log, schema: Schema) -> None:
    for name, y in zip(schema.roles.outcomes, log.y.T, strict=True):
        arm, seen = _arm_of(log, schema), ~y.isnan()
        if follow_up := schema.roles.follow_up(name):
            follow_up.check(y.numpy(), _by_arm(arm, schema))
            y = ((y >= 0) & (y <= follow_up.horizon)).double()
            if y.all():
                continue
        if not seen.all():
            _require_recorded(name, seen.numpy(), _by_arm(arm, schema))
        y, arm = y[seen], arm[seen]
        if y.min() == y.max():
            raise ValueError(
                f"Column {name!r} (outcome) is always {float(y[0]):g}, so nothing can affect it. "
                "Choose an outcome that varies."
            )
        usual = y != y.median()
        events = torch.bincount(arm, usual.double())[torch.bincount(arm) > 0]
        # A cost that no control incurs is by design, not a shortage of events.
        fewest = int(events[1:].min() if events[0] == 0 and len(events) > 1 else events.min())
        if usual.double().mean() < 0.25 and fewest < FEW_EVENTS:
            warn(
                f"Column {name!r} has only {fewest} events in one arm. Intervals of averages "
                "are widened for that; more rows, or a commoner outcome, would help."
            )


def _require_recorded(name: object, seen: np.ndarray, arms: dict[str, np.ndarray]) -> None:
    for where, rows in arms.items():
        if (count := int(seen[rows].sum())) < MIN_ARM_ROWS or seen.sum() < MIN_ROWS:
            raise ValueError(
                f"Column {name!r} (outcome) is known for only {count} rows{where}, too few to "
                "stand for the missing ones. Add rows."
            )


def _refuse_copies(log: Log, schema: Schema) -> None:
    """A covariate that is the treatment or an outcome, in any units."""
    targets = {
        name: y.abs() if schema.roles.follow_up(name) else y.nan_to_num(float(y.nanmedian()))
        for name, y in zip(schema.roles.outcomes, log.y.T, strict=True)
    }
    if schema.actions.doses:
        targets[schema.roles.dose] = log.dose
    # Cut as a covariate would be, or a copy with a heavy tail would no longer match.
    cut = [values.clamp(*fences(np.sort(values.numpy()))) for values in targets.values()]
    units = normalize(torch.stack([values - values.mean() for values in cut]), dim=1, eps=1e-300)
    products, squares = units.new_zeros(len(units), log.x.shape[1]), units.new_zeros(log.x.shape[1])
    for rows in chunks(len(log), log.x.shape[1]):
        x = log.x[rows].double()  # centred already
        products += units[:, rows] @ x
        squares += x.square().sum(0)
    for name, same in zip(targets, products.abs() > (1 - 1e-6) * squares.sqrt(), strict=True):
        if same.any():
            source = schema.covariates.features[int(same.nonzero()[0])].source
            raise ValueError(
                f"Covariate {source!r} equals {name!r}, up to its units. Covariates must be known "
                "before treatment: remove it."
            )


def _refuse_separation(log: Log, schema: Schema) -> None:
    """A covariate whose range in every other arm lies apart from its range in the control."""
    arm = _arm_of(log, schema)
    low = log.x.new_full((int(arm.max()) + 1, log.x.shape[1]), torch.inf)
    high = -low
    for rows in chunks(len(log), log.x.shape[1]):
        for k in arm[rows].unique():
            least, most = log.x[rows][arm[rows] == k].aminmax(dim=0)
            low[k], high[k] = low[k].minimum(least), high[k].maximum(most)
    apart = ((low[1:] > high[0]) | (high[1:] < low[0])).all(0)
    if apart.any():
        source = schema.covariates.features[int(apart.nonzero()[0])].source
        treatment = schema.roles.treatment
        raise no_overlap(f"covariate {source!r} determines {treatment!r}", treatment)


def no_overlap(cause: str, treatment: object) -> ValueError:
    return ValueError(
        f"There is no overlap: {cause}, so next to no treated row has a comparable control. "
        f"Remove any covariate that is a copy or a result of {treatment!r}; otherwise these rows "
        "cannot show the effect."
    )
