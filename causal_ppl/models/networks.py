"""Neural leaves: the paper's `subset` and `transform`, and the subject-candidate product."""

from collections.abc import Iterator
from functools import cached_property
from itertools import count, islice
from math import isqrt
from typing import Any

import torch
from torch import Tensor

from causal_ppl.frames.features import DOSE
from causal_ppl.frames.log import Inputs, contracted, inner
from causal_ppl.models.primitive import Leaf, Linear, Primitive
from causal_ppl.models.priors import Params, Prior


def _tanh(signal: Tensor) -> Tensor:
    """Through the sigmoid, whose CPU kernel is several times faster."""
    return torch.sigmoid(signal * 2).mul(2).sub_(1)


class Subset(Leaf):
    """A network with one tanh layer over a set of columns, and over any operands.

    The marginal likelihood gives each column a prior scale of its own, which mutes the idle ones.
    """

    cost = 4.0

    def __init__(self, *operands: Primitive, columns: Any = None, hidden: int = 6) -> None:
        super().__init__(*operands, columns=columns, hidden=hidden)

    def priors(self) -> dict[str, Prior]:
        width, hidden = len(self.columns), self.settings["hidden"]
        spread = max(width, 1) ** -0.5
        priors = {
            "input": Prior((width, hidden), spread, True, width > 1, jitter=0.6 * spread),
            "operand": Prior((len(self.operands), hidden), jitter=0.7),
            "bias": Prior((hidden,), jitter=0.7),
            "output": Prior((hidden,), tuned=True, jitter=0.1),
        }
        return {name: prior for name, prior in priors.items() if prior.shape[0]}

    def steepened(self, by_column: Tensor) -> Tensor:
        """A response often turns within the dose's range, which takes steeper units."""
        if DOSE not in self.columns:
            return by_column
        return by_column * by_column.new_tensor([[3.0 if c == DOSE else 1.0] for c in self.columns])

    def layer(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        """The hidden units, which come first, since that layout is several times faster."""
        across = (-1, *[1] * (inputs.x.dim() - 1))
        signal = params["bias"].reshape(across)
        if self.columns:
            signal = signal + inputs.project(self.columns, self.steepened(params["input"]))
        for position, operand in enumerate(operands):
            signal = torch.addcmul(signal, params["operand"][position].reshape(across), operand)
        return _tanh(signal)

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        return contracted(params["output"], self.layer(params, inputs, *operands))


class Transform(Subset):
    """A representation φ of the covariates, balanced between the arms, under a small head.

    The penalty is `balance` × rows × the squared linear-kernel MMD of φ between the arms.
    """

    cost = 5.0
    HEAD = 4

    def __init__(self, *, columns: Any = None, hidden: int = 6, balance: float = 0.1) -> None:
        Leaf.__init__(self, columns=columns, hidden=hidden, balance=balance)

    def priors(self) -> dict[str, Prior]:
        hidden = self.settings["hidden"]
        return {
            **super().priors(),
            "head": Prior((hidden + 2, self.HEAD), 0.7, jitter=0.5),
            "output": Prior((self.HEAD,), tuned=True, jitter=0.1),
        }

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        head, hidden = params["head"], self.layer(params, inputs).movedim(0, -1)
        return (
            _tanh(hidden @ head[2:] + inputs.action[..., :1] * head[1] + head[0]) @ params["output"]
        )

    def penalty(self, params: Params, inputs: Inputs) -> Tensor:
        treated = inputs.action[..., 0]
        contrast = treated / treated.sum().clamp(min=1) - (1 - treated) / (1 - treated).sum().clamp(
            min=1
        )
        strength = (2 * self.settings["balance"] * len(treated)) ** 0.5
        return strength * self.layer(params, inputs) @ contrast

    @property
    def reads_action(self) -> bool:
        return True


class Network(Leaf, Linear):
    """A wide network whose hidden layers were trained beforehand. Its last layer has a posterior.

    Args:
        columns: As for `Leaf`.
        layers: Each hidden layer's weights, shaped (1 + inputs, units), with the biases first.
    """

    cost = 4.0

    def __init__(self, *, columns: Any = None, layers: tuple[Tensor, ...]) -> None:
        super().__init__(columns=columns, layers=layers)

    def priors(self) -> dict[str, Prior]:
        return {"weight": Prior((self.settings["layers"][-1].shape[1],), 0.5, tuned=True)}

    def features(self, inputs: Inputs) -> Tensor:
        first, second = (layer.to(inputs.x) for layer in self.settings["layers"])
        hidden = (inputs.project(self.columns, first[1:]).movedim(0, -1) + first[0]).relu()
        return torch.nn.functional.silu(hidden @ second[1:] + second[0]).movedim(-1, 0)


class Kernel(Leaf):
    """A Gaussian process on a few columns, as a sum of fixed waves with a learned rate per column.

    Unlike a network it keeps some uncertainty about shapes that the rows have not shown.
    """

    WAVES = 24

    def __init__(self, *, columns: Any = None) -> None:
        super().__init__(columns=columns)

    @property
    def cost(self) -> float:  # type: ignore[override]
        return 2.0 + sum(column >= 0 for column in self.columns)

    def priors(self) -> dict[str, Prior]:
        return {
            "rate": Prior((len(self.columns),), 0.8, start=0.6),
            "weight": Prior((2, self.WAVES), 0.4, tuned=True),
        }

    @cached_property
    def frequencies(self) -> Tensor:
        """Evenly spread Normal points, from a formula so that a saved model need not hold them."""
        roots = torch.tensor([*islice(_primes(), len(self.columns))], dtype=torch.float64).sqrt()
        points = (roots[:, None] * torch.arange(1, self.WAVES + 1)).frac()
        evened = (points.argsort(1).argsort(1).double() + 0.5) / self.WAVES
        steep = evened.new_tensor([2.0 if column == DOSE else 1.0 for column in self.columns])
        return torch.special.ndtri(evened) * steep[:, None]

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        own, frequencies = sum(c >= 0 for c in self.columns), self.frequencies.to(inputs.x)

        def angles(side: slice) -> Tensor:
            return inputs.columns(self.columns[side]) * params["rate"][side] @ frequencies[side]

        even, odd = params["weight"] / self.WAVES**0.5
        if own < len(self.columns):
            # The action only turns the weights, so subjects cross actions in a matrix product.
            turn = angles(slice(own, None))
            even, odd = even * turn.cos() + odd * turn.sin(), odd * turn.cos() - even * turn.sin()
        angle = angles(slice(own))
        return inner(angle.cos(), even) + inner(angle.sin(), odd)


def _primes() -> Iterator[int]:
    return (n for n in count(2) if all(n % d for d in range(2, isqrt(n) + 1)))


class Match(Leaf):
    """A low-rank product of subject and candidate: Σ_r (x·U_r)(c·V_r)."""

    cost = 4.0

    def __init__(self, *, columns: Any = None, rank: int = 3) -> None:
        super().__init__(columns=columns, rank=rank)

    @property
    def sides(self) -> dict[str, tuple[int, ...]]:
        return {
            "subject": tuple(column for column in self.columns if column >= 0),
            "candidate": tuple(column for column in self.columns if column < 0),
        }

    def priors(self) -> dict[str, Prior]:
        rank = self.settings["rank"]
        return {
            name: Prior((len(columns), rank), 0.3, tuned=True, sparse=True, jitter=0.1)
            for name, columns in self.sides.items()
        }

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        sides = [inputs.project(columns, params[name]) for name, columns in self.sides.items()]
        return inner(*(side.movedim(0, -1) for side in sides))
