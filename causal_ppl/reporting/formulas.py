"""Programs as text, in column names and the data's own units."""

import html
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd
from torch import Tensor

from causal_ppl.frames.features import TREATED, Names
from causal_ppl.inference.ensemble.mixture import Mixture
from causal_ppl.inference.ensemble.pooling import member_program
from causal_ppl.inference.search.scoring import shape_of
from causal_ppl.models.families import Family
from causal_ppl.models.operators import Add, IfThenElse, Multiply
from causal_ppl.models.primitive import Primitive, View, number, total
from causal_ppl.models.program import Program
from causal_ppl.models.readable import Affine, Constant, Treated
from causal_ppl.models.rules import Term, Terms, term_text


class Text(str):
    """A string that displays with its line breaks."""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self)}</pre>"


def _split(node: Primitive, view: View, scale: float) -> tuple[float, list[str]]:
    """`scale` times a node, as a constant and a list of lines to add to it."""
    gated = isinstance(node, Multiply | IfThenElse) and isinstance(node.operands[0], Treated)
    if isinstance(node, Constant):
        return scale * float(view.values[node]["weight"]), []
    if isinstance(node, Affine):
        return node.parts(view, scale)
    if isinstance(node, Terms):
        return 0.0, node.lines(view, scale)
    if isinstance(node, Add):
        return _summed(node.operands, view, scale)
    if isinstance(node, Multiply) and isinstance(node.operands[0], Constant):
        return _split(node.operands[1], view, _split(node.operands[0], view, scale)[0])
    if gated and view.treated is not None:
        return _summed(node.operands[1:2] if view.treated else node.operands[2:], view, scale)
    if gated:
        tests = (view.names[TREATED].name, view.names[TREATED].negation)
        arms = zip(tests, node.operands[1:], strict=False)
        return 0.0, [f"if {test}: {arm.describe(view, scale)}" for test, arm in arms]
    return 0.0, [node.describe(view, scale)]


def _summed(nodes: Sequence[Primitive], view: View, scale: float) -> tuple[float, list[str]]:
    parts = [_split(node, view, scale) for node in nodes]
    return sum(constant for constant, _ in parts), [line for _, lines in parts for line in lines]


def program_lines(program: Program, mean: Tensor, family: Family, names: Names) -> list[str]:
    """The parts whose sum is the program: the constant, the baseline's, then the effect's."""
    ordered = sorted(program.addends, key=lambda node: node.reads_action)
    constant, lines = _summed(ordered, View(program.unpack(mean), names), family.scale)
    constant += family.center
    # A large offset needs more digits, to be as exact as the other parts.
    first = number(constant) if abs(constant) < 10 * family.scale else f"{constant:.12g}"
    return [first, *lines]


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
        values, scale = self.program.unpack(self.mixture.best.mean), self.mixture.family.scale
        nodes = [node for node in self.program.addends if node.reads_action]
        constant, lines = _summed(nodes, View(values, self.names, self.two_arms or None), scale)
        for node in nodes if self.two_arms else []:
            if isinstance(node, Terms):
                continue
            less, others = _split(node, View(values, self.names, treated=False), -scale)
            same = [line.lstrip("-") for line in others] == [
                line.lstrip("-") for line in _split(node, View(values, self.names, True), scale)[1]
            ]
            # A network that reads the arm prints alike under both.
            lines += [f"{line} if untreated" if same else line for line in others]
            constant += less
        return [number(constant)] * bool(constant or not lines) + lines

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
        kinds = [{_kind(node) for node in fit.program.skeleton.addends} for fit in mixture.fits]
        shares: dict[tuple, float] = defaultdict(float)
        for member in mixture.members:
            terms = mixture.fits[member.fit].program.terms
            for key in kinds[member.fit] | {_outline(terms[i]) for i in member.terms}:
                shares[key] += member.weight
        for node in self.program.addends:
            parts = [(total(_split(node, view, mixture.family.scale)[1]), _kind(node))]
            if isinstance(node, Terms):
                parts = [(term_text(term, self.names), _outline(term)) for term in node.terms]
            part = "effect" if node.reads_action else "baseline"
            rows += [(text, part, round(shares[key], 6)) for text, key in parts if text != "0"]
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
