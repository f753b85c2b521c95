"""Logged rows as immutable tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from causal_ppl.frames.groupings import Grouping, public

# Above either size, the large products of training run in single precision.
DOUBLE_PRECISION_ROWS, DOUBLE_PRECISION_CELLS = 3_000, 50_000
MOST_TRAITS = 20  # of the columns that describe an option, the last few are balanced and screened


class Inputs(NamedTuple):
    """What a program reads. Leading dimensions broadcast, so subjects can cross actions."""

    x: Tensor  # (..., covariates), then any propensity columns, then any codes of levels
    action: Tensor  # (..., treated + dose + flags and features of the option)

    def of_actions(self, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """A function of each action alone, which keeps the leading dimensions."""
        return compute(self.action)

    def columns(self, columns: tuple[int, ...]) -> Tensor:
        """The given columns, side by side; covariates come first."""
        own, acted = _sides(columns)
        if own is None or acted is None:
            return _take(self.x, own or slice(0)) if acted is None else _take(self.action, acted)
        parts = _take(self.x, own), _take(self.action, acted)
        rows = np.broadcast_shapes(parts[0].shape[:-1], parts[1].shape[:-1])
        return torch.cat([part.expand(*rows, -1) for part in parts], -1)

    def project(self, columns: tuple[int, ...], weight: Tensor) -> Tensor:
        """Weighted sums of columns, without crossing the inputs.

        A vector of weights gives shape (...), and a (columns, units) matrix gives (units, ...).
        """
        own, acted = _sides(columns)
        if own is None or acted is None:
            return contracted(weight, self.columns(columns).movedim(-1, 0))
        first, second = _take(self.x, own).movedim(-1, 0), _take(self.action, acted).movedim(-1, 0)
        return contracted(weight[: len(first)], first) + contracted(weight[len(first) :], second)


class Shortlists(Inputs):
    """Inputs in which each subject has some of the same actions: `action` is `distinct[place]`."""

    distinct: Tensor
    place: Tensor

    @classmethod
    def of(cls, x: Tensor, distinct: Tensor, place: Tensor) -> Shortlists:
        inputs = cls(x, distinct[place])
        inputs.distinct, inputs.place = distinct, place
        return inputs

    def of_actions(self, compute: Callable[[Tensor], Tensor]) -> Tensor:
        found = compute(self.distinct)
        return found.index_select(0, self.place.flatten()).unflatten(0, self.place.shape)


def contracted(weight: Tensor, table: Tensor) -> Tensor:
    """The sum over the first dimension of both. On few rows `tensordot` is mostly overhead."""
    return weight.t() @ table if table.dim() == 2 else torch.tensordot(weight, table, ([0], [0]))


def inner(left: Tensor, right: Tensor) -> Tensor:
    """Over the last dimension. Row by row, `einsum` would run a tiny matrix product for each."""
    if left.shape == right.shape:
        return (left * right).sum(-1)
    return torch.einsum("...r,...r->...", left, right)


@lru_cache(maxsize=256)
def _sides(columns: tuple[int, ...]) -> tuple[Any, Any]:
    """Where the covariates and the action's columns are, as a slice if they adjoin; or None."""

    def index(own: list[int]) -> slice | list[int]:
        return slice(own[0], own[-1] + 1) if own == [*range(own[0], own[-1] + 1)] else own

    sides = [c for c in columns if c >= 0], [-1 - c for c in columns if c < 0]
    return tuple(index(own) if own else None for own in sides)  # type: ignore[return-value]


def _take(table: Tensor, index: slice | list[int]) -> Tensor:
    if isinstance(index, slice):
        return table[..., index]
    return table.movedim(-1, 0)[index].movedim(0, -1)


def action_columns(options: Tensor, option: Tensor, dose: Tensor) -> Tensor:
    """Rows of the table of options, with the dose written in."""
    option, dose = torch.broadcast_tensors(option, dose)
    action = options[option]
    action[..., 1] = dose * action[..., 0]
    return action


@dataclass(frozen=True)
class PerRow:
    """Tensors with a row for each subject, which are sliced and joined together."""

    def __getitem__(self, rows: Any) -> Self:
        return self.combined([self], lambda tensors: tensors[0][rows])

    def to(self, device: str | torch.device) -> Self:
        return self.combined([self], lambda tensors: tensors[0].to(device))

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        return cls.combined(parts, torch.cat)

    @classmethod
    def combined(cls, parts: list[Self], combine: Callable[[list[Tensor]], Tensor]) -> Self:
        """Apply `combine` to each field's tensors in turn."""
        changed: dict[str, Any] = {}
        for name in (part.name for part in fields(cls) if not part.metadata.get("shared")):
            values = [getattr(part, name) for part in parts]
            if isinstance(values[0], PerRow):
                changed[name] = values[0].combined(values, combine)
            elif values[0] is not None:
                changed[name] = combine(values)
        return replace(parts[0], **changed)


@dataclass(frozen=True)
class KnownPropensities(PerRow):
    """The chances that the user gave."""

    treated: Tensor | None = None
    options: Tensor | None = None  # (rows, arms): of each arm but the control, given treatment
    option: Tensor | None = None  # of the logged candidate, given treatment
    dose: Tensor | None = None  # the logged dose's density or probability


@dataclass(frozen=True)
class Log(PerRow):
    """Covariates, action, outcomes, weights and clusters. Option 0 is the control.

    Logged rows come from `Rows` in a random order that does not depend on the table's, so the
    first rows are a sample.
    """

    x: Tensor
    option: Tensor
    dose: Tensor
    y: Tensor  # (rows, outcomes), in their own units; NaN if missing, and negated if censored
    weight: Tensor
    options: Tensor = field(metadata={"shared": True})  # (options, action columns)
    cluster: Tensor | None = None
    propensity: Tensor | None = None  # extra baseline columns, out of fold
    known: KnownPropensities = KnownPropensities()
    charges: Tensor | None = None  # (rows, costs): the part of each cost that depends on the row
    subject: Tensor | None = None  # a hash of the id that rows of one subject share
    in_range: Tensor | None = None  # whether the fit saw covariates like these
    label: Tensor | None = None  # a hash of the caller's index, to tell equal subjects apart
    levels: Tensor | None = None  # (rows, groupings): each row's codes
    eligible: Tensor | None = None  # (rows, 1 or options on offer)
    groups: Tensor | None = None  # (rows, quotas): each row's place in each, or -1
    noise: Tensor | None = None  # each row's sd beside the others', where that is known
    groupings: tuple[Grouping, ...] = field(default=(), metadata={"shared": True})

    def __len__(self) -> int:
        return len(self.x)

    def to(self, device: str | torch.device) -> Log:
        return replace(super().to(device), options=self.options.to(device))

    @property
    def treated(self) -> Tensor:
        return self.option > 0

    @property
    def dtype(self) -> torch.dtype:
        is_small = len(self) <= DOUBLE_PRECISION_ROWS and self.x.numel() <= DOUBLE_PRECISION_CELLS
        return torch.float64 if is_small else torch.float32

    def inputs(self, dtype: torch.dtype = torch.float64) -> Inputs:
        extras = [part.to(self.x) for part in (self.propensity, self.levels) if part is not None]
        x = torch.cat([self.x, *extras], -1) if extras else self.x
        return Inputs(x.to(dtype), action_columns(self.options.to(dtype), self.option, self.dose))

    @cached_property
    def level_codes(self) -> np.ndarray:
        """`levels`, shaped (groupings, rows), for the many tests that read them."""
        assert self.levels is not None
        return self.levels.T.long().contiguous().cpu().numpy()

    @cached_property
    def level_counts(self) -> list[int]:
        """How many codes each grouping has, with any that only these rows show."""
        pairs = zip(self.groupings, self.level_codes, strict=True)
        return [max(grouping.size, int(codes.max()) + 1) for grouping, codes in pairs]

    def with_public_levels(self) -> Log:
        if self.levels is None:
            return self
        return replace(self, levels=public(self.levels, self.groupings))

    @property
    def profile(self) -> tuple[Tensor, ...]:
        """The columns that tell subjects apart, as far as a saved model can."""
        levels = self.with_public_levels().levels
        return (*self.x.T, *(() if levels is None else levels.T))

    def without_levels(self) -> Log:
        """The same rows, each in a typical new level."""
        return self if self.levels is None else replace(self, levels=torch.zeros_like(self.levels))

    def given(self, option: Tensor | int, dose: Tensor | float = 0.0) -> Log:
        """The same subjects under another action."""
        return replace(
            self,
            option=torch.as_tensor(option).to(self.option).expand(len(self)),
            dose=torch.as_tensor(dose, dtype=torch.float64).to(self.dose).expand(len(self)),
        )

    def blind(self) -> Log:
        """The same subjects with no action at all."""
        return replace(self.given(0), options=self.options[:1, :2], propensity=None)

    def shuffle(self, rng: np.random.Generator) -> Tensor:
        """A random order of the rows."""
        return torch.from_numpy(rng.permutation(len(self))).to(self.x.device)

    def sample(self, rows: int, rng: np.random.Generator) -> Log:
        return self if len(self) <= rows else self[self.shuffle(rng)[:rows].sort().values]

    def folds(self, count: int, rng: np.random.Generator) -> Tensor:
        """A fold for each row. Clusters stay whole, and each arm is spread evenly."""
        order = self.shuffle(rng)
        if self.cluster is not None:
            units = int(self.cluster.max()) + 1
            position = torch.empty_like(order).scatter_(0, order, torch.arange(len(self)).to(order))
            present = self.cluster.unique()
            first = position.new_full((units,), len(self))
            first = first.scatter_reduce(0, self.cluster, position, "amin")[present]
            order = order[first.sort().values]
        order = order[self.option[order].argsort(stable=True)]
        dealt = torch.arange(len(order)).to(order) % count
        if self.cluster is None:
            return torch.empty_like(order).scatter_(0, order, dealt)
        return order.new_zeros(units).scatter_(0, self.cluster[order], dealt)[self.cluster]
