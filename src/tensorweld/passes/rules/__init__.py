"""How rules are declared."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Node, Op, Value
from tensorweld.ir.ops import Apply, Fn

# A rule takes the builder, the node's op and the node, whose operands are already simplified. It
# returns what replaces the results, or None. Whatever it builds is simplified in turn.
Rule: TypeAlias = Callable[[Builder, Any, Node], Value | Sequence[Value] | None]
Key: TypeAlias = type[Op] | Fn
AnyRule = TypeVar("AnyRule", bound=Rule)


class Rules:
    """Rules in order of priority, each for some classes of op or some functions."""

    def __init__(self, *parts: "Rules") -> None:
        self._entries: list[tuple[tuple[Key, ...], Rule]] = [e for part in parts for e in part._entries]
        self._matches: dict[Key, list[Rule]] = {}

    def on(self, *keys: Key) -> Callable[[AnyRule], AnyRule]:
        def declare(rule: AnyRule) -> AnyRule:
            self._entries.append((keys, rule))
            return rule

        return declare

    def apply(self, b: Builder, node: Node) -> tuple[Value, ...] | None:
        """What the first rule that fires returns."""
        for rule in self._matching(node.op):
            results = rule(b, node.op, node)
            if results is not None:
                return (results,) if isinstance(results, Value) else tuple(results)
        return None

    def _matching(self, op: Op) -> list[Rule]:
        key = op.fn if isinstance(op, Apply) else type(op)
        if key not in self._matches:
            names = {key, *type(op).__mro__}
            self._matches[key] = [rule for keys, rule in self._entries if not names.isdisjoint(keys)]
        return self._matches[key]
