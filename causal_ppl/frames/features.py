"""What an encoded column stands for, so that results can be told in the data's own terms."""

import math
import re
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

# Programs address covariates from 0 up and the action's columns from -1 down.
TREATED = -1
DOSE = -2


@dataclass(frozen=True)
class Feature:
    """One encoded column: `(value - center) / scale`."""

    name: str
    source: Hashable = None
    center: float = 0.0
    scale: float = 1.0
    kind: str = "number"  # or "whole", "date", "flag"
    negation: str = ""  # for a flag, how its absence reads
    span: tuple[float, float] = (-math.inf, math.inf)  # of the fitted values
    note: str = ""  # where it is not the column as it stands

    @property
    def symbol(self) -> str:
        """Its name in a formula."""
        return quoted(self.name)

    def value_text(self, encoded: float) -> str:
        value = self.center + self.scale * encoded
        if self.kind == "date":
            return str(np.datetime64(math.floor(value), "D"))
        return f"{round(value, 2 - math.floor(math.log10(self.scale))):.15g}"

    def test_text(self, encoded: float, above: bool) -> str:
        if self.kind == "flag":
            return self.symbol if above else self.negation
        limit = self.value_text(encoded)
        if self.kind == "whole":
            limit = str(math.floor(self.center + self.scale * encoded))
        return f"{self.symbol} {'>' if above else '<='} {limit}"

    def offset_text(self, encoded: float) -> str:
        """`age - 54`: the column measured from a point."""
        point = self.value_text(encoded)
        if point in ("0", "-0"):
            return self.symbol
        return f"{self.symbol} + {point[1:]}" if point[0] == "-" else f"{self.symbol} - {point}"


@dataclass(frozen=True)
class Names:
    """The features that a program can read."""

    covariates: tuple[Feature, ...]
    action: tuple[Feature, ...]
    # The further columns that follow from the propensity, at each of many propensities.
    propensities: np.ndarray | None = field(default=None, compare=False)

    def __getitem__(self, column: int) -> Feature:
        if column < 0:
            return self.action[-1 - column]
        if column < len(self.covariates):
            return self.covariates[column]
        return Feature("propensity")


def quoted(name: object) -> str:
    """A column's name, in backticks if it would read as a number."""
    return f"`{name}`" if re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?", str(name)) else str(name)


def level_flag(source: Hashable, label: object, center: float = 0.0) -> Feature:
    name = quoted(source)
    if isinstance(label, pd.Interval):
        return Feature(f"{name} in {label}", source, center, 1.0, "flag", f"{name} not in {label}")
    shown = repr(label if isinstance(label, str | int | float) else str(label))
    return Feature(f"{name} == {shown}", source, center, 1.0, "flag", f"{name} != {shown}")
