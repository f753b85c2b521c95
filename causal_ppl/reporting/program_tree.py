"""A program as a tree of labels, to be drawn."""

from typing import NamedTuple

from causal_ppl.models.expressions import Part, Sum
from causal_ppl.reporting.formulas import Formula

MOST_CHILDREN = 8


class Branch(NamedTuple):
    """A label, over the parts that it adds up or applies to."""

    label: str
    children: tuple[Branch, ...] = ()


def _branch(label: str, children: list[Branch]) -> Branch:
    if len(children) > MOST_CHILDREN:  # the last ones are those that read the treatment
        half, left_out = MOST_CHILDREN // 2, len(children) - MOST_CHILDREN + 1
        children = [*children[:half], Branch(f"{left_out} more parts"), *children[1 - half :]]
    return Branch(label, tuple(children))


def _of_part(part: Part) -> Branch:
    """Sums of several parts inside it become its children."""
    nested = [p for p in part.pieces if isinstance(p, Sum) and len(p.parts) > 1]
    label = "".join("…" if piece in nested else str(piece) for piece in part.pieces)
    children = [[*map(_of_part, inner.parts)] for inner in nested]
    if len(nested) > 1:
        return _branch(label, [_branch("sum", parts) for parts in children])
    return _branch(label, children[0] if nested else [])


def program_tree(formula: Formula) -> Branch:
    """The outcome, then the parts that ignore the treatment and the parts that read it."""
    baseline, effect = formula.sums
    if formula.is_instrumented:
        return _branch(formula.title, [*map(_of_part, baseline.parts)])
    acting = [*map(_of_part, effect.parts)] or [Branch("no effect")]
    children = _branch("baseline", [*map(_of_part, baseline.parts)]), _branch("treatment", acting)
    return Branch(formula.title, children)
