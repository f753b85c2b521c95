"""Telling exact copies of rows, as after a bad join, from rows that are equal by chance."""

import numpy as np
from scipy import special

from causal_ppl.frames.fingerprints import FALSE_ALARMS

# Fewer distinct rows make a table of counts, in which rows repeat by design.
MIN_DISTINCT = 50
# Covariates that predict well also make equal subjects agree, but hardly ever this often.
AGREEMENT = 0.9
# The usual gap between values over the smallest, above which equal values are no accident.
FINE_GRAIN = 20


def originals(
    counts: np.ndarray, subject: np.ndarray, result: np.ndarray, outcomes: np.ndarray
) -> np.ndarray:
    """How many independent rows stand behind each distinct row.

    Args:
        counts: How often each distinct row occurs.
        subject: A code for its covariates.
        result: A code for its action and outcomes.
        outcomes: Those outcomes, shaped (distinct rows, outcomes).
    """
    if len(counts) < MIN_DISTINCT or counts.max() == 1:
        return counts
    counts = counts // np.gcd.reduce(counts)
    copied = _agree_beyond_chance(counts, subject, result)
    if any(map(_is_fine_grained, outcomes.T)):
        copied |= _agree_beyond_chance(counts, result, subject)
    return np.where(copied, 1, counts)


def _agree_beyond_chance(counts: np.ndarray, shared: np.ndarray, rest: np.ndarray) -> np.ndarray:
    """Rows that agree on the `rest` with all that have their `shared` code, if that is the rule."""
    sizes, kinds = np.bincount(shared, counts), np.bincount(shared)
    repeated, agreeing = int((sizes > 1).sum()), (sizes > 1) & (kinds == 1)
    shares, values = np.unique(np.bincount(rest, counts) / counts.sum(), return_counts=True)
    lengths, groups = np.unique(sizes[sizes > 1], return_counts=True)
    expected = groups @ (shares ** lengths[:, None] @ values)
    found = int(agreeing.sum())
    is_rule = (
        found - expected > AGREEMENT * (repeated - expected)
        and special.bdtrc(found - 1, repeated, expected / repeated) < FALSE_ALARMS
    )
    return agreeing[shared] & bool(is_rule)


def _is_fine_grained(values: np.ndarray) -> bool:
    gaps = np.diff(np.unique(values))
    return len(gaps) > 0 and np.median(gaps) > FINE_GRAIN * gaps.min()
