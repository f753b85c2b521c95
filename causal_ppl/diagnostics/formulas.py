"""Programs as text, in column names and the data's own units."""

import html
from dataclasses import dataclass
from functools import cached_property

import pandas as pd
from torch import Tensor

from causal_ppl.frames.features import Names
from causal_ppl.inference.mixture import Mixture
from causal_ppl.inference.pooling import member_program
from causal_ppl.inference.pricing import shape_of
from causal_ppl.models.families import Family
from causal_ppl.models.operators import IfThenElse, Multiply
from causal_ppl.models.primitive import Primitive, View, number, total
from causal_ppl.models.program import Program
from causal_ppl.models.readable import Constant, Treated
from causal_ppl.models.terms import Term, Terms, term_text


class Text(str):
    """A string that displays with its line breaks."""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self)}</pre>"


def _lines(node: Primitive, view: View, family: Family) -> list[str]:
    scale = family.scale
    if isinstance(node, Terms):
        return node.lines(view, scale)
    if isinstance(node, Multiply | IfThenElse) and isinstance(node.operands[0], Treated):
        heads = [f"if {view.names[-1].name}", f"if {view.names[-1].negation}"]
        return [
            f"{h}: {arm.describe(view, scale)}"
            for h, arm in zip(heads, node.operands[1:], strict=False)
        ]
    return [node.describe(view, scale)]


def program_lines(program: Program, mean: Tensor, family: Family, names: Names) -> list[str]:
    """The parts whose sum is the program: the constant, the baseline's, then the effect's."""
    view = View(program.unpack(mean), names)
    constants = [node for node in program.addends if isinstance(node, Constant)]
    constant = family.center + family.scale * sum(
        float(view.values[c]["weight"]) for c in constants
    )
    rest = sorted((n for n in program.addends if n not in constants), key=lambda n: n.reads_action)
    first = number(constant) if abs(constant) < 100 * family.scale else f"{constant:.12g}"
    return [first, *(line for node in rest for line in _lines(node, view, family))]


def _stacked(title: str, lines: list[str]) -> Text:
    rows = [f"  - {line[1:]}" if line.startswith("-") else f"  + {line}" for line in lines[1:]]
    return Text("\n".join([f"{title} =", f"    {lines[0] if lines else 0}", *rows]))


@dataclass(frozen=True, repr=False)
class Formula:
    """The best program. Print it, or see `effect` and `stability`."""

    mixture: Mixture
    names: Names
    outcome: str
    two_arms: bool

    @property
    def program(self) -> Program:
        return self.mixture.best.program

    @property
    def has_effect(self) -> bool:
        """Whether any part of the program depends on the treatment."""
        return self.program.root.reads_action

    @property
    def lines(self) -> list[str]:
        return program_lines(self.program, self.mixture.best.mean, self.mixture.family, self.names)

    def _title(self, text: str) -> str:
        link = self.mixture.family.link
        return f"{text}{link}({self.outcome})" if link else f"{text}{self.outcome}"

    def __repr__(self) -> str:
        return str(_stacked(self._title(""), self.lines))

    def _repr_html_(self) -> str:
        return Text(self)._repr_html_()

    @property
    def effect_lines(self) -> list[str]:
        values, family = self.program.unpack(self.mixture.best.mean), self.mixture.family
        lines = []
        for node in (node for node in self.program.addends if node.reads_action):
            treated, control = (View(values, self.names, arm) for arm in (True, False))
            if not self.two_arms:
                lines += _lines(node, View(values, self.names), family)
            elif isinstance(node, Terms):
                lines += node.lines(treated, family.scale)
            else:
                parts = [
                    node.describe(treated, family.scale),
                    node.describe(control, -family.scale),
                ]
                opaque = parts[0].lstrip("-") == parts[1].lstrip("-") and parts[0] != "0"
                lines.append(f"change in {parts[0]}" if opaque else total(parts))
        return lines

    @property
    def effect(self) -> Text:
        """The effect's own formula: with two arms, treated minus control."""
        return _stacked(self._title("effect on "), self.effect_lines)

    @cached_property
    def stability(self) -> pd.DataFrame:
        """For each part, the weight of the averaged programs that have it.

        Terms count as the same when they do the same to the same columns, whatever the knots.
        """
        mixture, rows = self.mixture, []
        view = View(self.program.unpack(mixture.best.mean), self.names)
        held = [
            {_outline(terms[i]) for i in member.terms} | skeleton
            for position, fit in enumerate(mixture.fits)
            for terms, skeleton in [
                (fit.program.terms, {_kind(n) for n in fit.program.skeleton.addends})
            ]
            for member in mixture.members
            if member.fit == position
        ]
        weights = [
            m.weight
            for position in range(len(mixture.fits))
            for m in mixture.members
            if m.fit == position
        ]
        for node in self.program.addends:
            parts: list[tuple[str, tuple]] = [
                ("; ".join(_lines(node, view, mixture.family)), _kind(node))
            ]
            if isinstance(node, Terms):
                parts = [(term_text(term, self.names), _outline(term)) for term in node.terms]
            for text, key in parts if not isinstance(node, Constant) else []:
                share = sum(
                    weight for weight, keys in zip(weights, held, strict=True) if key in keys
                )
                rows.append((text, "effect" if node.reads_action else "baseline", share))
        return pd.DataFrame(rows, columns=["term", "part", "stability"]).set_index("term")


def _outline(term: Term) -> tuple:
    return tuple(sorted({(factor.column, factor.is_test) for factor in term}))


def _kind(node: Primitive) -> tuple:
    return shape_of(Program(node))


def programs_table(mixture: Mixture, names: Names) -> pd.DataFrame:
    """The averaged programs, the best one first and the rest by score."""
    rows = []
    for member in mixture.members:
        lines = program_lines(
            *member_program(mixture.fits[member.fit], member), mixture.family, names
        )
        text = total([f"({line})" if line.startswith("if ") else line for line in lines])
        rows.append((text, member.loss, member.cost, member.weight))
    return pd.DataFrame(rows, columns=["program", "loss", "structural_cost", "weight"])
