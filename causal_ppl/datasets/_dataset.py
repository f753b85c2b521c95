"""What every loader returns."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd


@dataclass(frozen=True, eq=False)
class Dataset:
    """A table and its columns' roles, with the truth and the split where they exist."""

    data: pd.DataFrame
    treatment: str
    outcome: str
    covariates: list[str]
    control: Any = None
    cluster: str | None = None
    weights: str | None = None
    dose: str | None = None
    """The column that holds how much was given."""
    outcomes: list[str] = field(default_factory=list)
    """Further outcomes, beyond `outcome`."""
    pair_features: list[str] = field(default_factory=list)
    """Columns that describe the subject-candidate pair of each row."""
    effect: np.ndarray | None = None
    """The true effect on each row."""
    response: pd.DataFrame | None = None
    """Each row's true expected outcome, with a column per dose."""
    is_test: np.ndarray | None = None
    """Which rows the standard split holds out."""

    @property
    def roles(self) -> dict[str, Any]:
        """The keyword arguments that tell `NESTER` which column is which."""
        names = ("treatment", "outcome", "covariates", "control", "cluster", "weights")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}
