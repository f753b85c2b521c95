"""Encoding covariates by encoders that are learned once and stored."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from causal_ppl.frames import columns, limits, text
from causal_ppl.frames.anonymity import MIN_GROUP, between, blurred, outer_bounds
from causal_ppl.frames.features import Feature, level_flag, quoted
from causal_ppl.frames.gaps import Gap, Measure, find_gaps
from causal_ppl.frames.table import listing, require_columns
from causal_ppl.runtime import note, warn

# Rules and networks read a flag for each level of a short category, and for the large levels of a
# long one. Every level also has a hierarchical intercept, which needs no flag.
FLAGGED_LEVELS, FLAGGED_SHARE = 20, 0.04
CATALOGUE_FLAGS = 64
# New values are cut off this far beyond the fitted range, as a share of that range.
RANGE_MARGIN = 0.25


@dataclass(frozen=True)
class NumberEncoder:
    """Clip, fill with the median and standardise; flag missing values if the fit saw any."""

    source: Hashable
    kind: columns.Kind
    fill: float
    low: float
    high: float
    features: tuple[Feature, ...]

    def encode(self, column: pd.Series, out: np.ndarray) -> np.ndarray:
        """Write the features into `out`, and return which rows are like fitted ones."""
        values = columns.read_numbers(column, self.kind)
        missing = np.isnan(values)
        filled = np.where(missing, self.fill, values)
        clipped = filled.clip(self.low, self.high)
        for position, feature in enumerate(self.features):
            raw = missing if position else clipped
            out[:, position] = (raw - feature.center) / feature.scale
        return (clipped == filled) & _missing_as_at_fit(
            self.source, missing, len(self.features) > 1
        )


@dataclass(frozen=True)
class LevelEncoder:
    """A flag for each of the larger levels."""

    source: Hashable
    flagged: tuple[str, ...]
    common: tuple[str, ...]
    has_rare: bool
    has_missing: bool
    features: tuple[Feature, ...]
    # Rare levels are not saved, since they may identify a subject.
    rare: frozenset[str] = field(default=frozenset(), repr=False)

    def encode(self, column: pd.Series, out: np.ndarray) -> np.ndarray:
        codes, labels = columns.merged(*columns.distinct(column))
        known = self.rare.union(self.common)
        if unseen := [label for key, label in labels.items() if key not in known]:
            origin = "were rare or not seen" if self.has_rare and not self.rare else "were not seen"
            fate = "They count as rare" if self.has_rare else "Their rows get supported=False"
            warn(
                f"Column {self.source!r} has levels that {origin} at fit ({listing(unseen, 5)}). "
                f"{fate}; check their spelling."
            )
        place = {key: position for position, key in enumerate(self.flagged)}
        raised = np.array([place.get(key, -1) for key in (*labels, "")])[codes]
        centers = np.array([feature.center for feature in self.features])
        rows = np.flatnonzero(raised >= 0)
        out[:] = -centers
        out[rows, raised[rows]] = (1 - centers)[raised[rows]]
        # Where the fit met rare levels, one more is no surprise.
        usual = np.array([*(key in known or self.has_rare for key in labels), True])[codes]
        return usual & _missing_as_at_fit(self.source, codes < 0, self.has_missing)


def _missing_as_at_fit(name: Hashable, missing: np.ndarray, was_missing: bool) -> np.ndarray:
    """False for missing values of a kind that the fit never saw."""
    if missing.any() and not was_missing:
        warn(
            f"Column {name!r} is missing in {missing.sum():,} of {len(missing):,} rows, and never "
            "was at fit. Those rows get a stand-in value and supported=False; check their source."
        )
    elif missing.all() and len(missing) >= limits.MIN_ROWS:
        warn(f"Column {name!r} is missing in all {len(missing):,} rows; check its source.")
    return ~missing | was_missing


@dataclass(frozen=True)
class Covariates:
    """The encoders for a set of columns, and the columns that were left out for being constant."""

    encoders: tuple[NumberEncoder | LevelEncoder, ...]
    left_out: tuple[Hashable, ...] = ()
    gaps: tuple[tuple[Gap, NumberEncoder], ...] = ()

    @classmethod
    def learn(
        cls, frame: pd.DataFrame, names: Sequence[Hashable], group: int = MIN_GROUP
    ) -> Covariates:
        encoders = {name: _learn_encoder(frame[name], group) for name in names}
        learned = cls(
            tuple(encoder for encoder in encoders.values() if encoder),
            tuple(name for name, encoder in encoders.items() if not encoder),
        )
        limits.refuse_above(
            len(learned.features),
            limits.MAX_ENCODED_COLUMNS,
            "columns after encoding categories",
            "Use fewer covariates, or merge levels.",
        )
        return learned

    def with_gaps(self, frame: pd.DataFrame) -> Covariates:
        """With a further column for each gap between two dates, or two near copies."""
        measures, place = {}, 0
        for encoder in self.encoders:
            if isinstance(encoder, NumberEncoder) and (first := encoder.features[0]).kind != "flag":
                missing = place + 1 if encoder.features[1:] else None
                measures[encoder.source] = Measure(encoder.kind, first.scale, place, missing)
            place += len(encoder.features)
        gaps = find_gaps(self.encode(frame)[0], measures) if len(measures) > 1 else []
        pairs = ((gap, _learn_numbers(gap.read(frame), "number", MIN_GROUP)) for gap in gaps)
        return replace(self, gaps=tuple((gap, encoder) for gap, encoder in pairs if encoder))

    @property
    def features(self) -> tuple[Feature, ...]:
        encoders = (*self.encoders, *(encoder for _, encoder in self.gaps))
        return tuple(feature for encoder in encoders for feature in encoder.features)

    @property
    def sources(self) -> list[Hashable]:
        return [encoder.source for encoder in self.encoders]

    def positions(self, sources: Sequence[Hashable]) -> tuple[int, ...]:
        """The encoded columns that come from the given source columns, and from no others."""
        kept = set(self.only(sources).features)
        return tuple(i for i, feature in enumerate(self.features) if feature in kept)

    def only(self, sources: Sequence[Hashable]) -> Covariates:
        return Covariates(
            tuple(encoder for encoder in self.encoders if encoder.source in sources),
            gaps=tuple(pair for pair in self.gaps if {*pair[0][:2]} <= {*sources}),
        )

    def encode(self, frame: pd.DataFrame, table: str = "data") -> tuple[Tensor, np.ndarray]:
        """The encoded rows, and which of them lie inside the fitted range."""
        require_columns(frame, self.sources, table)
        encoded = np.empty((len(frame), len(self.features)), dtype=np.float32)
        inside, start = np.ones(len(frame), dtype=bool), 0
        # A column at a time, so that no float64 copy of the table is ever made.
        plain = ((encoder, frame[encoder.source]) for encoder in self.encoders)
        for encoder, column in chain(plain, ((own, gap.read(frame)) for gap, own in self.gaps)):
            stop = start + len(encoder.features)
            inside &= encoder.encode(column, encoded[:, start:stop])
            start = stop
        return torch.from_numpy(encoded), inside


def _learn_encoder(column: pd.Series, group: int) -> NumberEncoder | LevelEncoder | None:
    kind = columns.kind_of(column)
    if kind == "label":
        return _learn_levels(column, group)
    return _learn_numbers(column, kind, group)


def _learn_numbers(column: pd.Series, kind: columns.Kind, group: int) -> NumberEncoder | None:
    name, values = column.name, columns.read_numbers(column, kind)
    missing = np.isnan(values)
    seen = np.sort(values[~missing])
    if len(seen) < group or (seen[0] == seen[-1] and not missing.any()):
        return None
    is_flag, usual = ((seen == 0) | (seen == 1)).all(), seen[len(seen) // 2]
    if is_flag:
        low, high = float(seen[0]), float(seen[-1])
    elif (seen != usual).sum() < group <= (seen == usual).sum():
        # The column's mean would give the few other values away, so only their side is kept.
        below, above = seen[seen < usual], seen[seen > usual]
        low = float(between(below[-1], usual) if len(below) else usual)
        high = float(between(usual, above[0]) if len(above) else usual)
    else:
        low, high = fences(seen, group)
    if cut := int((seen < low).sum() + (seen > high).sum()):
        note(f"Column {name!r} has {cut:,} values far from the rest, which were pulled in.")
    fill = float(usual if is_flag else blurred(seen, len(seen) // 2, group))
    filled = np.append(seen, np.full(missing.sum(), fill)).clip(low, high)
    center = float(filled.mean().clip(low, high))  # rounding can leave the range
    if is_flag:
        features = [Feature(str(name), name, center, 1.0, "flag", f"not {quoted(name)}")]
    else:
        two_valued, span = ((seen <= low) | (seen >= high)).all(), (high - low) or 1.0
        # Measured in spans, so that squares neither overflow nor vanish.
        scale = span if two_valued else span * float(((filled - center) / span).std())
        whole = "whole" if (seen == seen.round()).all() else "number"
        features = [Feature(str(name), name, center, scale, "date" if kind == "date" else whole)]
    features[0] = _annotated(features[0], (low, high), bool(cut), fill if missing.any() else None)
    if missing.any():
        features.append(_missing_flag(name, float(missing.mean())))
    # An end that was cut gets no margin, so that the fitted rows encode as they did here.
    margin = RANGE_MARGIN * (high - low)
    low, high = low - margin * bool(low <= seen[0]), high + margin * bool(high >= seen[-1])
    return NumberEncoder(name, kind, fill, low, high, tuple(features))


def _annotated(
    feature: Feature, span: tuple[float, float], is_cut: bool, fill: float | None
) -> Feature:
    low, high, usual = (
        feature.value_text((value - feature.center) / feature.scale) for value in (*span, fill or 0)
    )
    changes = [f"is held between {low} and {high}"] * is_cut
    changes += [f"counts as {usual} where it is missing"] * (fill is not None)
    note = f"{feature.symbol} {', and '.join(changes)}." * bool(changes)
    return replace(feature, span=span, note=note)


def _missing_flag(name: Hashable, share: float) -> Feature:
    shown = quoted(name)
    return Feature(f"{shown} is missing", name, share, 1.0, "flag", f"{shown} is known")


def fences(ordered: np.ndarray, group: int = MIN_GROUP) -> tuple[float, float]:
    """The range of sorted values, cut where a few lie wildly far from the rest."""
    tail = max(1, len(ordered) // 200)
    if len(ordered) > 4 * tail and ordered[tail] < ordered[-1 - tail]:
        # Neighbours come from the inner side alone, since the outer ones may be the wild values.
        low, high = blurred(ordered[tail:-tail], [0, -1], group)
        limit = 2 * (high - low) or np.inf
        least, most = outer_bounds(ordered.clip(low - limit, high + limit), group)
        return float(max(least, low - limit)), float(min(most, high + limit))
    return outer_bounds(ordered, group)


def _learn_levels(column: pd.Series, group: int) -> LevelEncoder | None:
    name = column.name
    codes, spellings = columns.distinct(column)
    declared = columns.is_categorical(column)
    if not declared and not text.are_codes(spellings):
        text.refuse_disguised_text(name, spellings)
    if group > 1 and len(spellings) == (codes >= 0).sum() >= limits.MIN_ROWS:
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
    common = [key for key in ranked if counts[key] >= group]
    rare = frozenset(ranked[len(common) :])
    flagged = common[1:] if len(ranked) == len(common) == 2 else common
    if group == 1:  # a catalogue, whose levels have no intercepts
        flagged = flagged[:CATALOGUE_FLAGS]
    elif len(common) > FLAGGED_LEVELS or len(rare) > len(common):
        flagged = common[:1] + [k for k in common[1:] if counts[k] >= FLAGGED_SHARE * len(column)]
    flagged = sorted(flagged)
    features = tuple(
        level_flag(name, text.trimmed(labels[key]), counts[key] / len(column))
        if key
        else _missing_flag(name, counts[key] / len(column))
        for key in flagged
    )
    return LevelEncoder(
        name, tuple(flagged), tuple(common), bool(rare), "" in counts, features, rare
    )
