"""A script that reads MLIR bytecode from standard input, and writes it to standard output as text."""

import sys


def main() -> None:
    from jaxlib.mlir import ir
    from jaxlib.mlir._mlir_libs import _jax_mlir_ext
    from jaxlib.mlir.dialects import chlo, mhlo, sdy, stablehlo

    registry = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    context = ir.Context()
    context.append_dialect_registry(registry)
    context.load_all_available_dialects()
    for register in chlo.register_dialect, mhlo.register_mhlo_dialect, sdy.register_dialect:
        register(context)
    stablehlo.register_dialect(context)
    data = sys.stdin.buffer.read()
    try:
        # A portable artifact names its version at the start, and is in a versioned dialect of its own.
        if b"StableHLO_v" in data[:32]:
            module = stablehlo.deserialize_portable_artifact(context, data)
        else:
            module = ir.Module.parse(data, context)
    except (ValueError, ir.MLIRError) as error:
        sys.exit(" ".join(str(error).split()))
    sys.stdout.buffer.write(module.operation.get_asm(binary=True, enable_debug_info=True))


if __name__ == "__main__":
    main()
