"""StableHLO's own interpreter tests. Set TENSORWELD_STABLEHLO_TESTS to the folder that holds `interpret`."""

import pytest
from frontends import interpret

import tensorweld as tw
from tensorweld.ir.printer import print_graph

BACKENDS = ["reference", "cpu"]

pytestmark = pytest.mark.skipif(
    interpret.suite_folder("interpret") is None, reason="TENSORWELD_STABLEHLO_TESTS is not set"
)


def test_the_folder_holds_the_suite() -> None:
    assert len(list(interpret.cases())) > 300


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", list(interpret.cases()), ids=str)
def test_interpret(case: interpret.Case, backend: str) -> None:
    interpret.run(case, lambda graph: tw.compile(tw.parse(print_graph(graph)), backend=backend))
