"""Refusing a log with no overlap, and warning of one with little."""

import torch

from causal_ppl.frames import limits
from causal_ppl.frames.checks import no_overlap
from causal_ppl.frames.log import Log
from causal_ppl.frames.schema import Schema
from causal_ppl.frames.table import listing
from causal_ppl.inference.assignment.propensities import LoggingPolicy
from causal_ppl.runtime import warn

POOR_OVERLAP = "Overlap is poor"
JUDGED_ROWS = 100_000
# Shares of rows that almost never get one of the arms.
NEGLIGIBLE, HOPELESS = 0.01, 0.9


def check_overlap(schema: Schema, logging: LoggingPolicy, log: Log, advice: str = "") -> None:
    """`advice` says what else the caller's estimator offers where overlap is thin."""
    if not logging.has_control:
        return
    sample, is_given = log[:JUDGED_ROWS], log.known.treated is not None
    is_open = logging.had_a_chance(sample)
    is_thin = is_open & ~torch.stack(logging.arm_support(sample)).all(0) & (not is_given)
    shut, thin = (float(rows.double().mean()) for rows in (~is_open, is_thin))
    if not shut and thin <= NEGLIGIBLE:
        return
    rule = "`propensity` is 0 or 1" if is_given else _rule(schema, logging, sample)
    fewest = min(int((is_open & side).sum()) for side in (sample.treated, ~sample.treated))
    # A small part of a log may be a clean experiment, but a sliver between two rules is not.
    rules = logging.exclusions
    is_sliver = rules is not None and bool(rules.never and rules.always)
    is_hopeless = thin > HOPELESS * (1 - shut) or (is_sliver and shut + thin > HOPELESS)
    if rule and (is_hopeless or (shut and fewest < limits.MIN_ARM_ROWS)):
        raise no_overlap(rule, schema.roles.treatment)
    if shut:
        warn(
            f"{POOR_OVERLAP}: about {round(shut * len(log)):,} of {len(log):,} rows ({shut:.0%}) "
            f"had no chance of the other arm ({rule}). The log cannot show their effect, so "
            "averages are for the other rows, and their own effects have supported=False."
        )
    if thin > NEGLIGIBLE:
        warn(
            f"{POOR_OVERLAP} for about {round(thin * len(log)):,} of {len(log):,} rows "
            f"({thin:.0%}), which are almost never seen in one arm. Their propensities are "
            "clipped, and their effects rest on the outcome model. "
            f"See overlap(){advice}."
        )


def _rule(schema: Schema, logging: LoggingPolicy, log: Log) -> str:
    """What sets the treatment, in words."""
    if logging.arm is None:
        return ""
    apart = (log.x[log.treated].mean(0) - log.x[~log.treated].mean(0)).abs() / log.x.std(0)
    parents = tuple(sorted(logging.parents, key=lambda parent: -float(apart[parent])))
    if logging.exclusions is not None:
        return logging.exclusions.describe(schema.names, parents)
    names = [table.settings["name"] for table in logging.arm.best.program.tables.values()]
    names += [schema.covariates.features[parent].source for parent in parents]
    return f"the treatment follows from {listing([*dict.fromkeys(names)], 4)}" * bool(names)
