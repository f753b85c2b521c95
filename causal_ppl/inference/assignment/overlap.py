"""Refusing a log with no overlap, and warning of one with little."""

import torch

from causal_ppl.frames.checks import no_overlap
from causal_ppl.frames.log import Log
from causal_ppl.frames.schema import Schema
from causal_ppl.inference.assignment.propensities import LoggingPolicy
from causal_ppl.runtime import warn

POOR_OVERLAP = "Overlap is poor"
JUDGED_ROWS = 100_000
# Shares of rows that almost never get one of the arms.
NEGLIGIBLE, HOPELESS = 0.01, 0.9


def check_overlap(schema: Schema, logging: LoggingPolicy, log: Log) -> None:
    if not logging.has_control or log.known.treated is not None:
        return
    sample = log[:JUDGED_ROWS]
    share = float(1 - torch.stack(logging.arm_support(sample)).all(0).double().mean())
    if share > HOPELESS and logging.parents:
        gap = sample.x[sample.treated].mean(0) - sample.x[~sample.treated].mean(0)
        apart = gap.abs() / sample.x.std(0)
        column = max(logging.parents, key=lambda parent: float(apart[parent]))
        raise no_overlap(schema.covariates.features[column].source, schema.roles.treatment)
    if share > NEGLIGIBLE:
        warn(
            f"{POOR_OVERLAP} for about {round(share * len(log)):,} of {len(log):,} rows "
            f"({share:.0%}), which are almost never seen in one arm. Their propensities are "
            "clipped, and their effects rest on the outcome model. See overlap(); for an average "
            "effect consider target='overlap' or target='treated'."
        )
