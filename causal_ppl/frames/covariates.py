"""Encoding covariates by rules that are learned once and stored."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from causal_ppl.frames import columns, limits, text
from causal_ppl.frames.features import Feature, level_flag
from causal_ppl.frames.table import listing, require_columns
from causal_ppl.runtime import warn

KEPT_LEVELS = 64
MIN_LEVEL_ROWS = 5
# Pooling more than this share of the rows into the rare level gets a warning.
POOLED_SHARE = 0.1
# New values are cut off this far beyond the fitted range, as a share of that range.
RANGE_MARGIN = 0.25


@dataclass(frozen=True)
class NumberRule:
    """Clip, fill with the median and standardise; flag missing values if the fit saw any."""

    source: Hashable
    kind: columns.Kind
    fill: float
    low: float
    high: float
    features: tuple[Feature, ...]

    def encode(self, column: pd.Series, out: np.ndarray) -> np.ndarray:
        """Write the features into `out`, and return which rows lie inside the fitted range."""
        values = columns.read_numbers(column, self.kind)
        missing = np.isnan(values)
        filled = np.where(missing, self.fill, values)
        clipped = filled.clip(self.low, self.high)
        for position, feature in enumerate(self.features):
            raw = missing if position else clipped
            out[:, position] = (raw - feature.center) / feature.scale
        return clipped == filled


@dataclass(frozen=True)
class LevelRule:
    """A flag for each common level. Rare and unseen levels raise no flag."""

    source: Hashable
    flagged: tuple[str, ...]
    common: tuple[str, ...]
    has_rare: bool
    features: tuple[Feature, ...]
    # Rare levels are not saved, since they may identify a subject.
    rare: frozenset[str] = field(default=frozenset(), metadata={"saved": False}, repr=False)

    def encode(self, column: pd.Series, out: np.ndarray) -> np.ndarray:
        codes, labels = columns.merged(*columns.distinct(column))
        known = self.rare.union(self.common)
        if unseen := [label for key, label in labels.items() if key not in known]:
            origin = "were rare or not seen" if self.has_rare and not self.rare else "were not seen"
            warn(
                f"Column {self.source!r} has levels that {origin} at fit ({listing(unseen, 5)}). "
                "They are treated as one rare level; check their spelling."
            )
        place = {key: position for position, key in enumerate(self.flagged)}
        raised = np.array([place.get(key, -1) for key in (*labels, "")])[codes]
        centers = np.array([feature.center for feature in self.features])
        rows = np.flatnonzero(raised >= 0)
        out[:] = -centers
        out[rows, raised[rows]] = (1 - centers)[raised[rows]]
        return np.ones(len(column), dtype=bool)


@dataclass(frozen=True)
class Covariates:
    """The rules for a set of columns, and the columns that were left out for being constant."""

    rules: tuple[NumberRule | LevelRule, ...]
    left_out: tuple[Hashable, ...] = ()

    @classmethod
    def learn(
        cls, frame: pd.DataFrame, names: Sequence[Hashable], min_level_rows: int = MIN_LEVEL_ROWS
    ) -> "Covariates":
        rules = {name: _learn_rule(frame[name], min_level_rows) for name in names}
        learned = cls(
            tuple(rule for rule in rules.values() if rule),
            tuple(name for name, rule in rules.items() if not rule),
        )
        limits.refuse_above(
            len(learned.features),
            limits.MAX_ENCODED_COLUMNS,
            "columns after encoding categories",
            "Use fewer covariates, or merge levels.",
        )
        return learned

    @property
    def features(self) -> tuple[Feature, ...]:
        return tuple(feature for rule in self.rules for feature in rule.features)

    def positions(self, sources: Sequence[Hashable]) -> tuple[int, ...]:
        """The encoded columns that come from the given source columns."""
        return tuple(i for i, feature in enumerate(self.features) if feature.source in sources)

    def only(self, sources: Sequence[Hashable]) -> "Covariates":
        return Covariates(tuple(rule for rule in self.rules if rule.source in sources))

    def encode(self, frame: pd.DataFrame, table: str = "data") -> tuple[Tensor, np.ndarray]:
        """The encoded rows, and which of them lie inside the fitted range."""
        require_columns(frame, [rule.source for rule in self.rules], table)
        encoded = np.empty((len(frame), len(self.features)), dtype=np.float32)
        inside, start = np.ones(len(frame), dtype=bool), 0
        # A column at a time, so that no float64 copy of the table is ever made.
        for rule in self.rules:
            stop = start + len(rule.features)
            inside &= rule.encode(frame[rule.source], encoded[:, start:stop])
            start = stop
        return torch.from_numpy(encoded), inside


def _learn_rule(column: pd.Series, min_level_rows: int) -> NumberRule | LevelRule | None:
    kind = columns.kind_of(column)
    if kind == "label":
        return _learn_levels(column, min_level_rows)
    return _learn_numbers(column, kind)


def _learn_numbers(column: pd.Series, kind: columns.Kind) -> NumberRule | None:
    name, values = column.name, columns.read_numbers(column, kind)
    missing = np.isnan(values)
    seen = np.sort(values[~missing])
    if len(seen) == 0 or (seen[0] == seen[-1] and not missing.any()):
        return None
    low, high = fences(seen)
    fill = float(seen[len(seen) // 2])
    filled = np.where(missing, fill, values).clip(low, high)
    center = float(filled.mean())
    if ((seen == 0) | (seen == 1)).all():
        features = [Feature(str(name), name, center, 1.0, "flag", f"not {name}")]
    else:
        two_valued, span = ((seen == low) | (seen == high)).all(), (high - low) or 1.0
        # Measured in spans, so that squares neither overflow nor vanish.
        scale = span if two_valued else span * float(((filled - center) / span).std())
        whole = "whole" if (seen == seen.round()).all() else "number"
        features = [Feature(str(name), name, center, scale, "date" if kind == "date" else whole)]
    if missing.any():
        features.append(_missing_flag(name, float(missing.mean())))
    # An end that was cut gets no margin, so that the fitted rows encode as they did here.
    margin = RANGE_MARGIN * (high - low)
    low, high = low - margin * bool(low == seen[0]), high + margin * bool(high == seen[-1])
    return NumberRule(name, kind, fill, low, high, tuple(features))


def _missing_flag(name: Hashable, share: float) -> Feature:
    return Feature(f"{name} is missing", name, share, 1.0, "flag", f"{name} is known")


def fences(ordered: np.ndarray) -> tuple[float, float]:
    """The range of sorted values, cut where a few lie wildly far from the rest."""
    tail = max(1, len(ordered) // 200)
    if len(ordered) <= 4 * tail or ordered[tail] == ordered[-1 - tail]:
        return float(ordered[0]), float(ordered[-1])
    low, high = ordered[tail], ordered[-1 - tail]
    reach = 2 * (high - low)
    return float(max(ordered[0], low - reach)), float(min(ordered[-1], high + reach))


def _learn_levels(column: pd.Series, min_level_rows: int) -> LevelRule | None:
    name = column.name
    codes, spellings = columns.distinct(column)
    declared = columns.is_categorical(column)
    if not declared and not text.are_codes(spellings):
        text.refuse_disguised_text(name, spellings)
    if min_level_rows > 1 and len(spellings) == (codes >= 0).sum() >= limits.MIN_ROWS:
        raise ValueError(
            f"Column {name!r} has a different value in each of its {len(spellings):,} rows "
            f"({listing(spellings, 2)}), so it looks like an id. Remove it from the covariates."
        )
    limits.refuse_above(len(spellings), limits.MAX_LEVELS, f"levels in {name!r}", "Merge levels.")
    codes, labels = columns.merged(codes, spellings)
    if not declared:
        text.refuse_near_spellings(name, labels, "levels")
    sizes = np.bincount(codes + 1, minlength=len(labels) + 1).tolist()
    counts = {key: size for key, size in zip(("", *labels), sizes, strict=True) if size}
    if len(counts) < 2:
        return None
    ranked = sorted(counts, key=lambda key: (-counts[key], key))
    common = [key for key in ranked[:KEPT_LEVELS] if counts[key] >= min_level_rows]
    rare = frozenset(ranked[len(common) :])
    pooled = sum(counts[key] for key in rare) / len(column)
    if len(rare) > 1 and pooled > POOLED_SHARE:
        warn(
            f"Column {name!r} has {len(rare):,} rare levels, in {pooled:.0%} of the rows. They are "
            "pooled, so differences among them are not adjusted for. If those may confound, add "
            "coarser groups or numbers that describe the levels."
        )
    if not common:
        return None
    flagged = sorted(common[1:] if len(ranked) == len(common) == 2 else common)
    features = tuple(
        level_flag(name, text.trimmed(labels[key]), counts[key] / len(column))
        if key
        else _missing_flag(name, counts[key] / len(column))
        for key in flagged
    )
    return LevelRule(name, tuple(flagged), tuple(common), bool(rare), features, rare)
