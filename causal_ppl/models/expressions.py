"""What a program prints as. One line, a part to a line, and the drawn tree all come from this."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor


def number(value: float | Tensor) -> str:
    return f"{float(f'{float(value):.3g}') + 0.0:g}"


def bracketed(text: str) -> str:
    return f"({text})" if " " in text else text


def with_powers(factors: Iterable[str]) -> list[str]:
    """Each factor once, with its power if it repeats."""
    return [text + f"**{power}" * (power > 1) for text, power in Counter(factors).items()]


class Part(NamedTuple):
    """One addend: text with sums set into it. A `conditional` one reads "if ...: ..."."""

    pieces: tuple[str | Sum, ...]
    conditional: bool = False

    def __str__(self) -> str:
        return "".join(map(str, self.pieces))


class Sum(NamedTuple):
    parts: tuple[Part, ...]

    def __str__(self) -> str:
        texts = [f"({part})" if part.conditional else str(part) for part in self.parts]
        first, *rest = texts or ["0"]
        return first + "".join(f" - {t[1:]}" if t.startswith("-") else f" + {t}" for t in rest)
