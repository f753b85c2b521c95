"""Which family an outcome has: the one that the user names, or the one that its values suggest."""

import torch
from torch import Tensor

from causal_ppl.models.families import Amount, Bernoulli, Count, Family, Student

MANY_ZEROS = 0.3  # of each arm's outcomes, for them to count as amounts
FAMILIES = {family.name: family for family in (Family, Student, Bernoulli, Count, Amount)}


def choose_family(y: Tensor, name: str, column: object, arm: Tensor | None = None) -> type[Family]:
    """The family asked for, checked against the outcome. "auto" picks only ones that fit means.

    It picks amounts only if it is told each row's `arm`.
    """
    binary, counted = (y == 0) | (y == 1), (y >= 0) & (y == y.round())
    if name == "auto":
        if binary.all():
            return Bernoulli
        if counted.all() and _count_like(y):
            return Count
        return Amount if arm is not None and _amount_like(y, arm) else Family
    kinds = ("bernoulli", binary, "0 or 1"), ("count", counted, "counts")
    for family, valid, holds in (*kinds, ("amount", y >= 0, "no negative value")):
        if name == family and not valid.all():
            raise ValueError(
                f"family={name!r} needs {column!r} to hold {holds}, but {int((~valid).sum()):,} "
                f"rows hold values such as {float(y[~valid][0]):g}. Recode it, or use 'normal'."
            )
    return FAMILIES[name]


def _amount_like(y: Tensor, arm: Tensor) -> bool:
    """Often zero in every arm, but not always, and otherwise skewed to the right."""
    zeros = (torch.bincount(arm, (y == 0).double()) / torch.bincount(arm))[arm.unique()]
    if y.min() < 0 or zeros.min() < MANY_ZEROS or zeros.max() == 1:
        return False
    return bool(y[y > 0].mean() > y[y > 0].median())


def _count_like(y: Tensor) -> bool:
    """Small, skewed and starting 0, 1, 2: unlike ratings, or money in whole units."""
    mean, spread = y.mean(), y.std()
    starts_low = all((y == value).any() for value in (0, 1, 2))
    skew = ((y - mean) ** 3).mean() / spread**3
    return bool(starts_low and y[y > 0].median() <= 10 and spread**2 > 0.8 * mean and skew > 0.5)
