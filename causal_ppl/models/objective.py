"""Objectives: effects and known costs joined by arithmetic."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from causal_ppl.frames.follow_up import FollowUp
from causal_ppl.frames.table import require_choice

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
Lookup = Callable[["Effect | Cost"], Tensor]


class Objective:
    """An expression in `Effect` and `Cost` terms."""

    def value(self, lookup: Lookup, guarded: bool = False) -> Tensor:
        return lookup(self)  # type: ignore[arg-type]

    def parts(self) -> Iterator[Objective]:
        yield self

    @property
    def is_linear(self) -> bool:
        return True

    def _join(self, symbol: str, left: Any, right: Any) -> Operation:
        for side in (left, right):
            if isinstance(side, Objective):
                continue
            if not isinstance(side, Real) or not math.isfinite(side):
                raise TypeError(
                    f"An objective is built from Effect, Cost and numbers, not {side!r}."
                )
            if symbol in "+-":
                raise TypeError(
                    f"Adding the bare number {side!r} changes no decision. For a charge per "
                    f"treated row, write Cost({side!r})."
                )
        if symbol == "/" and right == 0:
            raise ValueError("An objective cannot be divided by zero.")
        return Operation(
            symbol, *(s if isinstance(s, Objective) else float(s) for s in (left, right))
        )

    def __add__(self, other: Any) -> Operation:
        return self._join("+", self, other)

    def __radd__(self, other: Any) -> Operation:
        return self._join("+", other, self)

    def __sub__(self, other: Any) -> Operation:
        return self._join("-", self, other)

    def __rsub__(self, other: Any) -> Operation:
        return self._join("-", other, self)

    def __mul__(self, other: Any) -> Operation:
        return self._join("*", self, other)

    def __rmul__(self, other: Any) -> Operation:
        return self._join("*", other, self)

    def __truediv__(self, other: Any) -> Operation:
        return self._join("/", self, other)

    def __rtruediv__(self, other: Any) -> Operation:
        return self._join("/", other, self)

    def __neg__(self) -> Operation:
        return -1 * self


@dataclass(frozen=True, repr=False)
class Effect(Objective):
    """The change in an outcome's mean against the baseline, per `"subject"` or per `"treated"`.

    With `event` and `horizon` the outcome is a censored time, and `measure` is as for `NESTER`.
    """

    outcome: Hashable
    per: str = "subject"
    event: Hashable | None = None
    horizon: float | None = None
    measure: str = "rmst"

    def __post_init__(self) -> None:
        require_choice(self.per, ("subject", "treated"), "per")
        FollowUp.of(self.outcome, self.event, self.horizon, self.measure)

    @property
    def is_linear(self) -> bool:
        return self.per == "subject"

    def __repr__(self) -> str:
        given = [f for f in fields(self)[1:] if getattr(self, f.name) != f.default]
        settings = "".join(f", {f.name}={getattr(self, f.name)!r}" for f in given)
        return f"Effect({self.outcome!r}{settings})"


@dataclass(frozen=True, repr=False)
class Cost(Objective):
    """A known charge per treated row: a number, a mapping by arm or candidate, or a column."""

    amount: Any

    def __post_init__(self) -> None:
        if isinstance(self.amount, Mapping):  # so that later edits to it change no fitted model
            object.__setattr__(self, "amount", dict(self.amount))

    def __repr__(self) -> str:
        return f"Cost({self.amount!r})"


@dataclass(frozen=True, repr=False)
class Operation(Objective):
    symbol: str
    left: Objective | float
    right: Objective | float

    def value(self, lookup: Lookup, guarded: bool = False) -> Tensor:
        """`guarded` reflects negative denominators and pairs of negative factors, keeping their
        gradients, so that an optimiser is led to raise them."""
        left, right = (
            s.value(lookup, guarded) if isinstance(s, Objective) else s for s in self._sides
        )
        if guarded and isinstance(right, Tensor):
            if self.symbol == "*" and isinstance(left, Tensor) and left <= 0 and right <= 0:
                left, right = _reflected(left), _reflected(right)
            if self.symbol == "/":
                right = _reflected(right)
        return _OPERATORS[self.symbol](left, right)

    @property
    def _sides(self) -> tuple[Objective | float, Objective | float]:
        return self.left, self.right

    def parts(self) -> Iterator[Objective]:
        yield self
        for side in self._sides:
            if isinstance(side, Objective):
                yield from side.parts()

    @property
    def is_linear(self) -> bool:
        terms = [side for side in self._sides if isinstance(side, Objective)]
        curved = {"*": len(terms) == 2, "/": isinstance(self.right, Objective)}.get(self.symbol)
        return not curved and all(term.is_linear for term in terms)

    def __repr__(self) -> str:
        def text(side: Objective | float, is_right: bool) -> str:
            if not isinstance(side, Operation):
                return repr(side) if isinstance(side, Objective) else f"{side:g}"
            tighter = side.symbol in "*/" and self.symbol in "+-"
            level = (side.symbol in "*/") == (self.symbol in "*/") and not is_right
            return repr(side) if tighter or level else f"({side!r})"

        return f"{text(self.left, False)} {self.symbol} {text(self.right, True)}"


def _reflected(value: Tensor) -> Tensor:
    return value + (value.abs().clamp(min=1e-12) - value).detach()


@dataclass(frozen=True)
class Goal:
    """An objective over a vector of mean effects: on the outcomes, the costs and the share."""

    objective: Objective
    sign: float  # -1 to minimise
    outcomes: tuple[Hashable, ...]
    costs: tuple[Cost, ...]

    @classmethod
    def of(cls, maximize: Any, minimize: Any, further: Sequence[Hashable] = ()) -> Goal:
        objective = maximize if minimize is None else minimize
        if (maximize is None) == (minimize is None) or not isinstance(objective, Objective):
            raise TypeError(
                "Give exactly one of `maximize` and `minimize`, built from cp.Effect and cp.Cost: "
                "for example maximize=cp.Effect('revenue') - cp.Cost(0.10)."
            )
        parts = list(objective.parts())
        outcomes = tuple(
            dict.fromkeys([*(p.outcome for p in parts if isinstance(p, Effect)), *further])
        )
        costs = tuple(p for i, p in enumerate(parts) if isinstance(p, Cost) and p not in parts[:i])
        if not outcomes:
            raise ValueError(
                f"The objective {objective!r} has no Effect. Add the outcome to change."
            )
        for name in ("objective", "share", *["cost"] * bool(costs)):
            if name in outcomes:
                raise ValueError(f"Results use the name {name!r} themselves. Rename that column.")
        return cls(objective, 1.0 if minimize is None else -1.0, outcomes, costs)

    @property
    def follow_ups(self) -> dict[Hashable, FollowUp | None]:
        """For each outcome in the objective."""
        found: dict[Hashable, FollowUp | None] = {}
        for part in (part for part in self.objective.parts() if isinstance(part, Effect)):
            own = FollowUp.of(part.outcome, part.event, part.horizon, part.measure)
            if found.setdefault(part.outcome, own) != own:
                raise ValueError(
                    f"The objective measures {part.outcome!r} in two ways. Give its effects the "
                    "same `event`, `horizon` and `measure`, or copy the column."
                )
        return found

    @property
    def size(self) -> int:
        return len(self.outcomes) + len(self.costs) + 1

    @property
    def quantities(self) -> dict[Hashable, Tensor]:
        """What can be reported or budgeted, each as weights on the effects."""
        unit = torch.eye(self.size, dtype=torch.float64)
        named = dict(zip(self.outcomes, unit, strict=False))
        own, nested = self._charges(self.objective)
        if own or nested:
            times = unit.new_tensor([(own | nested)[place] for place in range(len(self.costs))])
            named["cost"] = times @ unit[len(self.outcomes) : -1]
        return named

    def _charges(self, part: Objective | float) -> tuple[Counter[int], Counter[int]]:
        """How often a sum charges each cost, and the most that any sum inside it does.

        Equal costs in one sum are separate charges. Across a product or a ratio, as in
        `(Effect("y") - Cost(1)) / Cost(1)`, they are the same charge.
        """
        if not isinstance(part, Operation):
            return Counter([self.costs.index(part)] if isinstance(part, Cost) else []), Counter()
        (left, in_left), (right, in_right) = map(self._charges, (part.left, part.right))
        if part.symbol in "*/" and all(isinstance(s, Objective) for s in (part.left, part.right)):
            return Counter(), left | right | in_left | in_right
        return left + right, in_left | in_right

    def lookup(self, effects: Tensor, per_treated: bool = False) -> Lookup:
        def effect_of(term: Effect | Cost) -> Tensor:
            if isinstance(term, Cost):
                effect = effects[len(self.outcomes) + self.costs.index(term)]
            else:
                effect = effects[self.outcomes.index(term.outcome)]
            return effect / effects[-1] if per_treated or not term.is_linear else effect

        return effect_of

    def value(self, effects: Tensor, per_treated: bool = False) -> Tensor:
        return self.objective.value(self.lookup(effects, per_treated))

    def is_sound(self, effects: Tensor) -> bool:
        """Whether no denominator, and no pair of factors, is negative."""
        lookup = self.lookup(effects)
        for part in self.objective.parts():
            if (
                isinstance(part, Operation)
                and part.symbol in "*/"
                and isinstance(part.right, Objective)
            ):
                both = isinstance(part.left, Objective) and part.left.value(lookup) < 0
                if part.right.value(lookup) <= 0 and (part.symbol == "/" or both):
                    return False
        return True

    def denominators(self) -> list[Objective]:
        parts = [part for part in self.objective.parts() if isinstance(part, Operation)]
        return [p.right for p in parts if p.symbol == "/" and isinstance(p.right, Objective)]

    def gradient(self, effects: Tensor) -> Tensor:
        """The objective's gradient at these mean effects, signed so that higher is better."""
        with torch.inference_mode(False), torch.enable_grad():
            point = effects.detach().double().clone().requires_grad_()
            value = self.sign * self.objective.value(self.lookup(point), guarded=True)
            return torch.autograd.grad(value, point)[0].nan_to_num(0.0, 0.0, 0.0)

    def limits(self, budget: Mapping[Hashable, float] | None) -> tuple[Tensor, Tensor]:
        """A budget as weights on the effects, shaped (budgets, effects), and the amounts."""
        if budget is not None and not isinstance(budget, Mapping):
            raise TypeError(f"`budget` maps a name to an amount, such as {{'cost': {budget!r}}}.")
        named = self.quantities
        for name, amount in (budget or {}).items():
            if name not in named:
                raise ValueError(
                    f"The budget names {name!r}, which was not modelled. Budget one of "
                    f"{list(named)}, or if it is a column of outcomes, refit with "
                    f"outcomes=[{name!r}]."
                )
            if not isinstance(amount, Real) or not 0 <= float(amount) < math.inf:
                raise ValueError(f"The budget on {name!r} must be zero or more, not {amount!r}.")
        # In one order, so that no result depends on the caller's.
        given = {name: budget[name] for name in named if budget and name in budget}
        rows = [named[name] for name in given]
        amounts = torch.tensor([*map(float, given.values())], dtype=torch.float64)
        return torch.stack(rows) if rows else amounts.reshape(0, self.size), amounts
