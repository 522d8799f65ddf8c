"""Holds a recipe for each set of weights, and rewrites any specialisation of the program by them."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Final, TypeAlias

from tensorweld.compress.layers import Layer, find_layers
from tensorweld.compress.quantization.options import Options
from tensorweld.compress.quantization.products import Products
from tensorweld.compress.quantization.recipes import Recipe, is_moderate, is_quantizable, uncalibrated
from tensorweld.compress.quantization.tables import Rows, Table, find_tables, look_up, rounded_rows
from tensorweld.compress.source import Change, Compressed
from tensorweld.errors import UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.types import DType, TensorType
from tensorweld.library.tensor import Tensor, where
from tensorweld.passes.dead_code import remove_dead_code
from tensorweld.passes.rewrite import rewrite

Site: TypeAlias = Layer | Table

_NESTED: Final = "nested"


def unit(site: Site) -> Hashable:
    """What stays in float or not as a whole. All that is inside loops and branches goes together."""
    return _NESTED if site.is_nested else site.key


class Quantizer:
    def __init__(self, options: Options, calibrated: Mapping[Hashable, Recipe]) -> None:
        self.allowed: frozenset[Hashable] | None = None  # The units to quantize, if not all.
        self._options = options
        self._recipes: dict[Hashable, Recipe] = {(key, False): x for key, x in calibrated.items()}
        self._rows: dict[Hashable, Rows] = {}

    def __call__(self, graph: Graph) -> Compressed:
        sites = find_sites(graph)
        if not (sites or self._recipes or self._rows) and all(x.type.size for x in graph.parameters):
            raise nothing_to_quantize(graph)
        chosen = {x.node: x for x in sites if self.allowed is None or unit(x) in self.allowed}
        changes = [
            Change(x.node, self._how(x), partial(self._alone, x))
            if x.node in chosen
            else Change(x.node, "unchanged", None)
            for x in sites
        ]
        return Compressed(self._rewritten(graph, chosen, {}), changes)

    def switchable(self, graph: Graph, units: Sequence[Hashable]) -> Graph:
        """Takes a boolean for each unit after its own arguments, so that one compilation tries any choice."""
        switches = {each: Value(TensorType(DType.BOOL)) for each in units}
        graph = Graph((*graph.parameters, *switches.values()), graph.nodes, graph.results)
        return self._rewritten(graph, {x.node: x for x in find_sites(graph)}, switches)

    def _rewritten(
        self, graph: Graph, sites: Mapping[Node, Site], switches: Mapping[Hashable, Value]
    ) -> Graph:
        products, outermost = Products(), set(graph.nodes)

        def rule(
            b: Builder, node: Node, operands: list[Value], regions: list[Graph]
        ) -> Sequence[Value] | None:
            results: Sequence[Value]
            if site := sites.get(node):
                x = Tensor(b, operands[node.operands.index(site.input)])
                results = [self._built(site, x, products).value]
            elif switches and tuple(regions) != node.regions:
                results = b.node(node.op, operands, regions)
            else:
                return None
            if not switches or node not in outermost:
                return results
            switch = Tensor(b, switches[unit(site) if site else _NESTED])
            pairs = zip(results, b.node(node.op, operands, node.regions), strict=True)
            return [where(switch, Tensor(b, new), Tensor(b, old)).value for new, old in pairs]

        return remove_dead_code(rewrite(graph, rule))

    def _built(self, site: Site, x: Tensor, products: Products) -> Tensor:
        if isinstance(site, Table):
            return look_up(site, self._rows_of(site), x)
        return products.build(site, self._recipe_of(site), x)

    def _alone(self, site: Site) -> Graph:
        b = Builder(site.node.where)
        return b.finish([self._built(site, Tensor(b, b.parameter(site.input.type)), Products()).value])

    def _how(self, site: Site) -> str:
        return (self._rows_of(site) if isinstance(site, Table) else self._recipe_of(site)).how

    def _recipe_of(self, layer: Layer) -> Recipe:
        if (key := (layer.key, layer.is_nested)) not in self._recipes:
            self._recipes[key] = uncalibrated(layer, self._options)
        return self._recipes[key]

    def _rows_of(self, table: Table) -> Rows:
        if table.key not in self._rows:
            self._rows[table.key] = rounded_rows(table)
        return self._rows[table.key]


def find_sites(graph: Graph) -> list[Site]:
    tables = (table for table in find_tables(graph) if is_moderate(table.weights))
    return [*tables, *filter(is_quantizable, find_layers(graph))]


def nothing_to_quantize(graph: Graph) -> UnsupportedError:
    nodes = list(graph.all_nodes())
    products = [node for node in nodes if isinstance(node.op, ops.Dot | ops.Convolution)]
    narrow = (x.op.type for x in nodes if isinstance(x.op, ops.Constant) and x.op.type.dtype.is_integer)
    fix = ""
    has_narrow_weights = any(x.dtype.bits <= 8 and x.rank > 1 for x in narrow)
    if has_narrow_weights or any(x.results[0].dtype.is_integer for x in products):
        reason, fix = "its weights are already integers", "quantize the original float model"
    elif find_layers(graph):
        reason = "its layers are tiny, or have weights that are not finite"
    elif products:
        reason = "none of its products has one constant matrix of weights, the same at each use"
        fix = "if the weights are arguments, export the model with them as constants, as by closing over them"
    else:
        reason = "it has no matrix products, convolutions or embedding tables"
    return UnsupportedError(f"there is nothing to quantize in this program: {reason}", fix=fix)
