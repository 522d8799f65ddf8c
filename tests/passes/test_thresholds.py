import pytest
from passes.checking import checked, formula, program

from tensorweld.passes.pipeline import optimize

TYPE = "tensor<64xf32>"


@pytest.mark.parametrize(
    ("direction", "threshold", "compared"),
    [("GT", "0.0", True), ("GE", "0.0", False), ("GT", "-1.0", False)],
)
def test_a_mask_reads_the_rectified_value_only_where_that_is_exact(direction, threshold, compared):
    graph = program(
        f"%a: {TYPE}",
        f"""%zero = stablehlo.constant dense<0.0> : {TYPE}
        %c = stablehlo.constant dense<{threshold}> : {TYPE}
        %y = stablehlo.maximum %a, %zero : {TYPE}
        %mask = stablehlo.compare {direction}, %a, %c : ({TYPE}, {TYPE}) -> tensor<64xi1>
        %r = stablehlo.select %mask, %c, %y : tensor<64xi1>, {TYPE}""",
        TYPE,
    )
    assert formula(checked(optimize, graph)).count("maximum") == 1 + compared
