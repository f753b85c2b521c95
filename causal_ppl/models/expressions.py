"""What a program prints as. One line, a part to a line, and the drawn tree all come from this."""

from typing import NamedTuple

from torch import Tensor


def number(value: float | Tensor) -> str:
    return f"{float(f'{float(value):.3g}') + 0.0:g}"


def bracketed(text: str) -> str:
    return f"({text})" if " " in text else text


class Part(NamedTuple):
    """One addend: text with sums set into it. A `conditional` one reads "if ...: ..."."""

    pieces: tuple[str | Sum, ...]
    conditional: bool = False

    def __str__(self) -> str:
        return "".join(map(str, self.pieces))


class Sum(NamedTuple):
    """A constant and parts to add to it."""

    constant: float = 0.0
    parts: tuple[Part, ...] = ()

    @classmethod
    def of(cls, *pieces: str | Sum, conditional: bool = False) -> Sum:
        """A sum of one part."""
        return cls(0.0, (Part(pieces, conditional),))

    @classmethod
    def joined(cls, sums: list[Sum]) -> Sum:
        parts = tuple(part for addend in sums for part in addend.parts)
        return cls(sum(addend.constant for addend in sums), parts)

    @property
    def addends(self) -> list[Part]:
        """The constant, unless it is zero beside other parts, and then those."""
        shown = bool(self.constant or not self.parts)
        return [*[Part((number(self.constant),))] * shown, *self.parts]

    @property
    def as_factor(self) -> tuple[str | Sum, ...]:
        """Its pieces in a product."""
        return ("(", self, ")") if " " in str(self) else (self,)

    def __str__(self) -> str:
        first, *rest = (f"({part})" if part.conditional else str(part) for part in self.addends)
        return first + "".join(f" - {t[1:]}" if t.startswith("-") else f" + {t}" for t in rest)
