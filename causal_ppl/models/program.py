"""A program: a graph of primitives, seen as a sum of parts that the search can change."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from causal_ppl.models.factors import Rule
from causal_ppl.models.levels import Levels, levels_in
from causal_ppl.models.operators import Add, Hole, Multiply
from causal_ppl.models.primitive import Graph, Linear, Primitive
from causal_ppl.models.readable import Treated
from causal_ppl.models.rules import Rules


def addends(node: Primitive) -> Iterator[Primitive]:
    if isinstance(node, Add | Hole):
        for operand in node.operands:
            yield from addends(operand)
    else:
        yield node


def _ungated(node: Primitive) -> tuple[Primitive, bool]:
    """The node under any gate by the treatment, and whether there was one."""
    if isinstance(node, Multiply) and isinstance(node.operands[0], Treated):
        return node.operands[1], True
    return node, False


@dataclass(frozen=True, eq=False)
class Program(Graph):
    """An immutable graph of primitives under `root`."""

    @cached_property
    def addends(self) -> tuple[Primitive, ...]:
        return tuple(addends(self.root))

    @cached_property
    def effect(self) -> Program:
        """The addends that read the action."""
        return Program(Add(*(node for node in self.addends if node.reads_action)))

    @cached_property
    def linear_parts(self) -> list[tuple[Linear, bool]]:
        parts = map(_ungated, self.addends)
        return [(node, gated) for node, gated in parts if isinstance(node, Linear)]

    @cached_property
    def curved(self) -> Program:
        """The addends that are not linear in their parameters."""
        return Program(Add(*(n for n in self.addends if not isinstance(_ungated(n)[0], Linear))))

    @cached_property
    def fixed(self) -> Program:
        """The addends that have no parameters."""
        return Program(Add(*(node for node in self.curved.addends if not Graph(node).sites)))

    @cached_property
    def trained(self) -> Program:
        """The other curved addends."""
        return Program(Add(*(n for n in self.curved.addends if n not in self.fixed.addends)))

    @cached_property
    def leaves(self) -> list[tuple[Primitive, bool]] | None:
        """The addends, each with whether it is gated, if none has operands."""
        parts = [*map(_ungated, self.addends)]
        return None if any(node.operands for node, _ in parts) else parts

    @property
    def is_linear(self) -> bool:
        return not self.curved.sites

    @cached_property
    def tables(self) -> dict[Primitive, Levels]:
        """The addends that are tables of levels, gated or not, each with its table."""
        return {node: table for node in self.curved.addends for table in levels_in(node)}

    def with_tables(self, tables: Iterable[Primitive]) -> Program:
        """The program with these addends in place of its own tables."""
        return Program(Add(*tables, *(node for node in self.addends if node not in self.tables)))

    @property
    def holes(self) -> list[Hole]:
        return [node for node in self.nodes if isinstance(node, Hole)]

    @cached_property
    def rules(self) -> tuple[Rule, ...]:
        return tuple(
            rule for node in self.addends if isinstance(node, Rules) for rule in node.rules
        )

    @cached_property
    def base_model(self) -> Program:
        """The program without its rules, and with each hole's network in the hole's place."""
        kept = Program(Add(*(node for node in self.addends if not isinstance(node, Rules))))
        return kept.rewritten(lambda node: node.operands[0] if isinstance(node, Hole) else node)

    def plus(self, *nodes: Primitive) -> Program:
        return Program(Add(self.root, *nodes))

    def rewritten(self, change: Callable[[Primitive], Primitive]) -> Program:
        """Apply `change` from the leaves up. Untouched nodes keep their identity."""
        new: dict[Primitive, Primitive] = {}
        for node in self.nodes:
            operands = tuple(new[operand] for operand in node.operands)
            new[node] = change(node if operands == node.operands else node.rebuilt(operands))
        return Program(new[self.root])
