"""A program as a tree of labels, to be drawn."""

from typing import NamedTuple

from causal_ppl.models.operators import Add, Exp, IfThenElse, Multiply, Subtract
from causal_ppl.models.primitive import Primitive, View, number
from causal_ppl.models.program import addends
from causal_ppl.models.readable import Affine, Constant, Treated
from causal_ppl.models.rules import Terms
from causal_ppl.reporting.formulas import Formula

MOST_CHILDREN = 8


class Branch(NamedTuple):
    """A label, over the parts that it adds up or applies to."""

    label: str
    children: tuple["Branch", ...] = ()


def _branch(label: str, children: list[Branch]) -> Branch:
    if len(children) > MOST_CHILDREN:
        children = [*children[: MOST_CHILDREN - 1], Branch("and more")]
    return Branch(label, tuple(children))


def _summands(text: str) -> list[str]:
    """A formula cut at each sign outside brackets."""
    parts, depth = [""], 0
    for word in text.split(" "):
        if depth == 0 and word in ("+", "-"):
            parts.append(word.strip("+"))
        else:
            parts[-1] += f"{word} "
            depth += word.count("(") - word.count(")")
    return [part.strip() for part in parts]


def _parts(node: Primitive, view: View, scale: float) -> list[Branch]:
    """Branches whose sum is `scale` times the node."""
    if isinstance(node, Add):
        return [part for operand in addends(node) for part in _parts(operand, view, scale)]
    if isinstance(node, Subtract):
        return _parts(node.operands[0], view, scale) + _parts(node.operands[1], view, -scale)
    if isinstance(node, Terms):
        return [Branch(line) for line in node.lines(view, scale)]
    if isinstance(node, Affine):
        return [Branch(part) for part in _summands(node.describe(view, scale))]
    if isinstance(node, Multiply | IfThenElse) and isinstance(node.operands[0], Treated):
        tests = (view.names[-1].name, view.names[-1].negation)
        arms = zip(tests, node.operands[1:], strict=False)
        return [_branch(f"if {test}", _parts(arm, view, scale)) for test, arm in arms]
    if isinstance(node, IfThenElse) and node.is_sigmoid:
        height, index = node.operands[1].describe(view, scale), node.operands[0]
        return [_branch(f"{height} * sigmoid", _parts(index, view, node.settings["beta"]))]
    if isinstance(node, IfThenElse):
        labels, scales = ("if above 0", "then", "else"), (1.0, scale, scale)
        sides = zip(labels, node.operands, scales, strict=True)
        return [_branch("gate", [_branch(name, _parts(n, view, s)) for name, n, s in sides])]
    if isinstance(node, Multiply) and isinstance(node.operands[0], Constant):
        factor = float(view.values[node.operands[0]]["weight"])
        return _parts(node.operands[1], view, scale * factor)
    if isinstance(node, Multiply):
        factors = zip(node.operands, (1.0, scale), strict=True)
        return [_branch("product", [_summed(_parts(n, view, s)) for n, s in factors])]
    if isinstance(node, Exp):
        rate = float(node.rate(view.values[node]))
        return [_branch(f"{number(scale / rate)} * expm1", _parts(node.operands[0], view, rate))]
    return [Branch(node.describe(view, scale))]


def _summed(parts: list[Branch]) -> Branch:
    return parts[0] if len(parts) == 1 else _branch("sum", parts)


def program_tree(formula: Formula) -> Branch:
    """The outcome, then the parts that ignore the treatment and the parts that read it."""
    program, family = formula.program, formula.mixture.family
    view = View(program.unpack(formula.mixture.best.mean), formula.names)
    sides: dict[bool, list[Branch]] = {False: [Branch(formula.lines[0])], True: []}
    for node in program.addends:
        if not isinstance(node, Constant):
            sides[node.reads_action] += _parts(node, view, family.scale)
    title = f"{family.link}({formula.outcome})" if family.link else formula.outcome
    effect = _branch("treatment", sides[True] or [Branch("no effect")])
    return Branch(title, (_branch("baseline", sides[False]), effect))
