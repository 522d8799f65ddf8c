"""The command's options and exit statuses. The work is imported late, so that `--help` is quick."""

import functools
import math
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Final, NoReturn

import click

from tensorweld import __version__
from tensorweld.cli import display
from tensorweld.cli.request import Compression, Request
from tensorweld.errors import TensorweldError

MISMATCH: Final = 1
USER_ERROR: Final = 2
BUG: Final = 3
INTERRUPTED: Final = 130

_PATH = click.Path(path_type=Path, readable=False)  # Whatever reads the file explains what is wrong with it.
_SHARED = (
    click.argument("model", type=_PATH),
    click.option(
        "--inputs", "archive", type=_PATH, metavar="DATA.npz", help="All inputs, by name or in order."
    ),
    click.option(
        "--input", "files", multiple=True, metavar="NAME=FILE.npy", help="One input. Repeat for each."
    ),
    click.option(
        "--shape", "shapes", multiple=True, metavar="NAME=1x128", help="The shape of a random input."
    ),
    click.option(
        "--seed", type=click.IntRange(min=0), default=0, show_default=True, help="For random inputs."
    ),
    click.option("--threads", type=int, help="By default TENSORWELD_THREADS, or else every available CPU."),
    click.option("--memory-limit", type=int, metavar="BYTES", help="Recompute to keep scratch within this."),
    click.option("--recompute", type=float, default=1.0, help="Above 1 recomputes more; below, stores more."),
    click.option(
        "--pin", "pins", multiple=True, metavar="NAME=PLACE", help="inline, stage or materialise. Repeatable."
    ),
    click.option("--autotune", is_flag=True, help="Time several schedules, and remember the fastest."),
    click.option("--autotune-seconds", type=float, help="Autotune for about this long, instead of 10."),
    click.option("--dump", type=_PATH, metavar="FOLDER", help="Write the IR after each pass and stage."),
    click.option("--tf32", is_flag=True, help="On cuda, round f32 factors so that tensor cores take them."),
)
_COMPRESSION = (
    click.argument("model", type=_PATH),
    click.option(
        "--calibration",
        "--inputs",
        multiple=True,
        type=_PATH,
        metavar="DATA.npz",
        help="Typical inputs. Repeatable.",
    ),
    click.option(
        "--test", multiple=True, type=_PATH, metavar="DATA.npz", help="Other inputs, for the report."
    ),
    click.option(
        "--shape", "shapes", multiple=True, metavar="NAME=1x128", help="An input's shape, without data."
    ),
    click.option("--threads", type=int, help="For the timings. By default, as for the other commands."),
    click.option("-o", "--output", type=_PATH, metavar="SMALL.tw", help="Where to save the result."),
)
_BACKEND = click.option(
    "--backend", default="cpu", show_default=True, help="cpu, cuda, opencl, pjrt, reference or a plug-in."
)


class _Range(click.FloatRange):
    """Click's own lets NaN through, since it is beyond neither bound."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


def _with_request(command: Callable[..., int]) -> Callable[..., int]:
    """Adds the options that every command has, and gathers them into its first argument."""

    @functools.wraps(command)
    def gathered(**options: Any) -> int:
        request = Request(**{name: options.pop(name) for name in Request._fields})
        return command(request, **options)

    return functools.reduce(lambda inner, option: option(inner), reversed(_SHARED), gathered)


def _with_compression(command: Callable[..., int]) -> Callable[..., int]:
    """Likewise for the commands that compress a model."""

    @functools.wraps(command)
    def gathered(**options: Any) -> int:
        return command(Compression(**{name: options.pop(name) for name in Compression._fields}), **options)

    return functools.reduce(lambda inner, option: option(inner), reversed(_COMPRESSION), gathered)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__)
def commands() -> None:
    """Compile tensor programs to machine code, and run them.

    MODEL is an .onnx or .tw file, a SavedModel folder, StableHLO text or bytecode, or a jax.export artifact.
    Without inputs, each command uses seeded random ones.
    """


@commands.command()
@_with_request
@_BACKEND
@click.option(
    "-o",
    "--output",
    type=_PATH,
    metavar="RESULTS.npz",
    help="Save under the outputs' names, or as result0, result1 and so on.",
)
def run(request: Request, backend: str, output: Path | None) -> int:
    """Compile MODEL, call it once and show its results."""
    from tensorweld.cli.commands import run_model

    run_model(request, backend, output)
    return 0


@commands.command()
@_with_request
@_BACKEND
@click.option("--seconds", type=_Range(0, 3600), default=1.0, show_default=True, help="Time to spend.")
def bench(request: Request, backend: str, seconds: float) -> int:
    """Time the compilation of MODEL, and its calls."""
    from tensorweld.cli.commands import bench_model

    bench_model(request, backend, seconds)
    return 0


@commands.command()
@_with_request
@_BACKEND
@click.option("--tolerance", type=_Range(0, 1), help="Instead of the square root of epsilon.")
def verify(request: Request, backend: str, tolerance: float | None) -> int:
    """Compare MODEL's machine code with the reference evaluator.

    Integers, booleans, NaNs and infinities must be equal. Any other float may differ from the
    reference's value r by tolerance * (|r| + m), where m is the median size of that result's non-zero
    values. The tolerance is the square root of the epsilon of the coarsest float type that the
    program computes in: half the digits must agree. The exit status is 1 if a result differs.
    """
    from tensorweld.cli.commands import verify_model

    return 0 if verify_model(request, backend, tolerance) else MISMATCH


@commands.command("test-backend")
@click.argument("backend")
@click.option("--match", default="*", metavar="GLOB", help='Only these cases, such as "add/*" or "*/f32".')
@click.option("--verbose", is_flag=True, help="Also list the cases that are unsupported.")
def test_backend(backend: str, match: str, verbose: bool) -> int:
    """Run the test kit on a back end.

    The exit status is 1 if a case is wrong or an error, or if none is right.
    """
    from tensorweld.cli.commands import run_kit

    return 0 if run_kit(backend, match, verbose) else MISMATCH


@commands.command()
@_with_request
@_BACKEND
@click.option("--kernel", "kernels", multiple=True, metavar="K", help="Show only this kernel. Repeatable.")
@click.option("--all", "everything", is_flag=True, help="Show every kernel, not just the slowest.")
@click.option("--assembly", is_flag=True, help="Add that of the chosen kernels, the page or the program.")
@click.option("-o", "--output", type=_PATH, metavar="PAGE.html", help="Also write a self-contained page.")
def explain(
    request: Request,
    backend: str,
    kernels: tuple[str, ...],
    everything: bool,
    assembly: bool,
    output: Path | None,
) -> int:
    """Show MODEL's kernels: what is in each, why, and how fast it runs."""
    from tensorweld.cli.commands import explain_model

    explain_model(request, backend, kernels, everything, assembly, output)
    return 0


@commands.command()
@_with_compression
@click.option("--sparsity", type=float, default=0.9, show_default=True, help="The share of weights that go.")
@click.option(
    "--structure",
    type=click.Choice(["unstructured", "blocks", "channels"]),
    default="unstructured",
    help="Zeros anywhere, by default; zeros in runs; or whole neurons, channels and heads.",
)
@click.option("--block", type=int, help="The outputs in a run of zeros: 2, 4, 8 or 16. By default 4.")
def prune(request: Compression, sparsity: float, structure: str, block: int | None) -> int:
    """Remove the weights that MODEL needs least, and report on the result."""
    from tensorweld.cli.compressing import prune_model

    prune_model(request, sparsity, structure, block)
    return 0


@commands.command()
@click.argument("model", type=_PATH)
@click.option("-o", "--output", "folder", type=_PATH, metavar="FOLDER", required=True, help="Where to write.")
@click.option("--name", default="net", show_default=True, help="Starts the names of files and symbols.")
@click.option("--target", metavar="TRIPLE", help="By default this machine's. See `tensorweld targets`.")
@click.option("--cpu", metavar="NAME", help="By default the target's baseline. 'native' is this machine's.")
@click.option(
    "--shape",
    "shapes",
    multiple=True,
    metavar="NAME=1x128[@LABEL]",
    help="The shape of an input. Each label gets its own functions.",
)
@click.option("--inputs", "archive", type=_PATH, metavar="DATA.npz", help="For the self-test and shapes.")
@click.option(
    "--weights",
    type=click.Choice(["embed", "file"]),
    default="embed",
    help="In the object, by default, or in a file of their own.",
)
@click.option("--optimize", type=click.Choice(["speed", "size"]), default="speed", help="By default, speed.")
@click.option("--threads", type=int, help="The most that a call may use. With a memory limit, 1 by default.")
@click.option("--memory-limit", type=int, metavar="BYTES", help="For the scratch of all threads together.")
@click.option("--exact", is_flag=True, help="Forbid inexact rewrites.")
@click.option("--shared", is_flag=True, help="Also link a shared library, with the compiler that CC names.")
@click.option("--self-test/--no-self-test", default=True, help="Writing it runs the program, here.")
def build(**options: Any) -> int:
    """Compile MODEL to an object file and a C header, which need no library."""
    from tensorweld.cli.build import build_model

    build_model(**options)
    return 0


@commands.command()
def targets() -> int:
    """List the machines that `build` can compile for."""
    from tensorweld.aot.targets import listing

    display.say(listing())
    return 0


@commands.command()
@_with_compression
@click.option("--mode", default="auto", show_default=True, help="auto, static, dynamic or weights.")
@click.option("--ranges", default="least_error", show_default=True, help="least_error, minmax or percentile.")
@click.option("--weight-bits", default=8, show_default=True, help="8, or 4 with float activations.")
@click.option("--activation-bits", default=8, show_default=True, help="8 or 16.")
@click.option("--block", type=int, help="How many weights share a scale. For 4 bits, 32 by default.")
@click.option("--max-error", type=float, help="Keep sensitive layers in float. 0.01 allows an error of 1%.")
def quantize(request: Compression, **options: object) -> int:
    """Turn MODEL's layers into integer ones, and report on size, speed and error.

    An archive of data holds one call's inputs, or many joined or stacked along the first axis.
    """
    from tensorweld.cli.compressing import quantize_model

    quantize_model(request, **options)
    return 0


def exit_status(arguments: Sequence[str] | None = None) -> int:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: display.warning(str(message))
            return int(commands.main(arguments, prog_name="tensorweld", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        return USER_ERROR
    except TensorweldError as error:
        display.error(str(error))
        return USER_ERROR
    except MemoryError:
        display.error("there is not enough memory")
        return USER_ERROR
    except (click.Abort, KeyboardInterrupt):
        display.note("interrupted")
        return INTERRUPTED
    except Exception:
        traceback.print_exc()
        display.error("this is a bug in tensorweld; please report it with the program and the lines above")
        return BUG


def main() -> NoReturn:
    sys.exit(exit_status())
