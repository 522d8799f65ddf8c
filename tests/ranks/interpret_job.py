"""Runs those of StableHLO's interpreter tests that are for this many ranks, and names them."""

import re

import numpy as np
from frontends.interpret import COLLECTIVES, suite_folder

import tensorweld as tw
from tensorweld.formats.stablehlo.pretty import parse_source


def modules():
    """Each test's name, the text of its program, and for each rank the inputs and the results."""
    for name in COLLECTIVES.split():
        for part in re.split(r"(?m)^// -----$", (suite_folder("interpret") / f"{name}.mlir").read_text()):
            (module,) = parse_source(part, name).operations
            (main,) = (x for x in module.regions[0].operations if x.attributes["sym_name"] == "main")
            operations = main.regions[0].operations
            constants = {x.results[0]: x.attributes["value"] for x in operations if "value" in x.attributes}
            (run,) = (x for x in operations if x.name == "interpreter.run_parallel")
            checks = {
                x.operands[0]: x.attributes["0"] for x in operations if x.name == "check.expect_eq_const"
            }
            grid = run.attributes["programs"]
            text = (
                part[: part.index("  func.func @main")].replace(f"func @{grid[0][0]}(", "func @main(") + "}"
            )
            counts = f"mhlo.num_replicas = {len(grid)}, mhlo.num_partitions = {len(grid[0])}"
            text, title = (
                re.sub(r"module @\w+", f"module attributes {{{counts}}}", text),
                re.search(r"module @(\w+)", part)[1],
            )
            sides = [constants[x] for x in run.operands], [checks[x] for x in run.results]
            yield f"{name}:{title}", text, *(_by_rank(side, len(grid) * len(grid[0])) for side in sides)


def _by_rank(values, ranks):
    arrays, count = [np.broadcast_to(x.array, x.type.shape) for x in values], len(values) // ranks
    return [arrays[rank * count :][:count] for rank in range(ranks)]


if __name__ == "__main__":
    for name, text, inputs, expected in modules():
        if len(inputs) == tw.ranks():
            for program in tw.parse(text), tw.parse(str(tw.parse(text))):
                for got, want in zip(
                    tw.compile(program)(*inputs[tw.rank()]), expected[tw.rank()], strict=True
                ):
                    np.testing.assert_array_equal(got, want, name, strict=True)
            if tw.rank() == 0:
                print(name)
