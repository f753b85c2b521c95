"""Logged rows as immutable tensors."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# Above this many rows, the large products of training run in single precision.
DOUBLE_PRECISION_ROWS = 3_000
ORDERED_ROWS = 100_000


class Inputs(NamedTuple):
    """What a program reads. Leading dimensions broadcast, so subjects can cross actions."""

    x: Tensor  # (..., covariates)
    action: Tensor  # (..., treated + dose + flags and features of the option)

    def columns(self, columns: tuple[int, ...]) -> Tensor:
        """The given columns, side by side; covariates come first."""
        own, acted = [c for c in columns if c >= 0], [-1 - c for c in columns if c < 0]
        if not own or not acted:
            return _take(self.action, acted) if acted else _take(self.x, own)
        parts = _take(self.x, own), _take(self.action, acted)
        rows = np.broadcast_shapes(parts[0].shape[:-1], parts[1].shape[:-1])
        return torch.cat([part.expand(*rows, -1) for part in parts], -1)

    def project(self, columns: tuple[int, ...], weight: Tensor) -> Tensor:
        """Weighted sums of columns, without crossing the inputs.

        A vector of weights gives shape (...), and a (columns, units) matrix gives (units, ...).
        """
        own, acted = [c for c in columns if c >= 0], [-1 - c for c in columns if c < 0]
        sides = ((self.x, own, weight[: len(own)]), (self.action, acted, weight[len(own) :]))
        sums = [
            torch.tensordot(part, _take(table, taken).movedim(-1, 0), ([0], [0]))
            for table, taken, part in sides
            if taken or (table is self.x and not acted)
        ]
        return sums[0] if len(sums) == 1 else sums[0] + sums[1]


def _take(table: Tensor, columns: list[int]) -> Tensor:
    start = columns[0] if columns else 0
    if columns == list(range(start, start + len(columns))):
        return table[..., start : start + len(columns)]
    return table.movedim(-1, 0)[columns].movedim(0, -1)


def action_columns(options: Tensor, option: Tensor, dose: Tensor) -> Tensor:
    """Rows of the table of options, with the dose written in."""
    option, dose = torch.broadcast_tensors(option, dose)
    action = options[option]
    action[..., 1] = dose * action[..., 0]
    return action


@dataclass(frozen=True)
class Log:
    """Covariates, action, outcomes, weights and clusters. Option 0 is the control."""

    x: Tensor
    option: Tensor
    dose: Tensor
    y: Tensor  # (rows, outcomes), in their own units
    weight: Tensor
    options: Tensor  # (options, action columns), shared by all rows
    cluster: Tensor | None = None
    propensity: Tensor | None = None  # extra baseline columns, out of fold
    known: dict[str, Tensor] = field(default_factory=dict)  # propensities and charges

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Any) -> "Log":
        return self._map(lambda tensor: tensor[rows])

    @classmethod
    def joined(cls, logs: list["Log"]) -> "Log":
        """Subjects from several logs, one after another."""
        names = ("x", "option", "dose", "y", "weight")
        known = {key: torch.cat([log.known[key] for log in logs]) for key in logs[0].known}
        columns = {name: torch.cat([getattr(log, name) for log in logs]) for name in names}
        return cls(**columns, options=logs[0].options, known=known)

    def to(self, device: str | torch.device) -> "Log":
        return replace(self._map(lambda tensor: tensor.to(device)), options=self.options.to(device))

    def _map(self, change: Any) -> "Log":
        values = {part.name: getattr(self, part.name) for part in fields(self)}
        changed = {
            k: change(v) for k, v in values.items() if isinstance(v, Tensor) and k != "options"
        }
        return replace(self, **changed, known={k: change(v) for k, v in self.known.items()})

    @property
    def treated(self) -> Tensor:
        return self.option > 0

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64 if len(self) <= DOUBLE_PRECISION_ROWS else torch.float32

    def inputs(self, dtype: torch.dtype = torch.float64) -> Inputs:
        x = self.x if self.propensity is None else torch.cat([self.x, self.propensity], -1)
        return Inputs(x.to(dtype), action_columns(self.options.to(dtype), self.option, self.dose))

    def given(self, option: Tensor | int, dose: Tensor | float = 0.0) -> "Log":
        """The same subjects under another action."""
        return replace(
            self,
            option=torch.as_tensor(option).to(self.option).expand(len(self)),
            dose=torch.as_tensor(dose, dtype=torch.float64).to(self.dose).expand(len(self)),
        )

    def shuffle(self, rng: np.random.Generator) -> Tensor:
        """A random order of the rows that does not depend on the order they came in."""
        order = rng.permutation(len(self))
        if len(self) <= ORDERED_ROWS:
            keys = torch.column_stack([self.x[:, :30], self.dose, self.y, self.option])
            order = np.lexsort(keys.cpu().numpy().T)[order]
        return torch.from_numpy(order).to(self.x.device)

    def sample(self, rows: int, rng: np.random.Generator) -> "Log":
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
