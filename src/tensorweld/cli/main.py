"""Gathers the commands, and gives their exit statuses. They import the compiler late, for `--help`'s sake."""

import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Final, NoReturn

import click

from tensorweld import __version__
from tensorweld.cli import display
from tensorweld.cli.build import build, targets
from tensorweld.cli.commands import MISMATCH, bench, explain, run, verify
from tensorweld.cli.compressing import prune, quantize
from tensorweld.errors import TensorweldError
from tensorweld.explain.findings import printable

USER_ERROR: Final = 2
BUG: Final = 3
INTERRUPTED: Final = 130


@click.group(
    commands=[bench, build, explain, prune, quantize, run, targets, verify],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__)
def commands() -> None:
    """Compile tensor programs to machine code, and run them.

    MODEL is an .onnx or .tw file, a SavedModel folder, StableHLO text or bytecode, or a jax.export artifact.
    Without inputs, each command uses seeded random ones.
    """


@commands.command("test-backend")
@click.argument("backend")
@click.option("--match", default="*", metavar="GLOB", help='Only these cases, such as "add/*" or "*/f32".')
@click.option("--verbose", is_flag=True, help="Also list the cases that are unsupported.")
def test_backend(backend: str, match: str, verbose: bool) -> int:
    """Run the test kit on a back end.

    The exit status is 1 if a case is wrong or an error, or if none is right.
    """
    from tensorweld.testing import check_backend

    counts = Counter(dict.fromkeys(("right", "unsupported", "wrong", "error"), 0))
    for outcome in check_backend(backend, match):
        counts[outcome.verdict] += 1
        if outcome.verdict != "right" and (verbose or outcome.verdict != "unsupported"):
            click.echo(printable(f"{outcome.verdict} {outcome.name}: {outcome.detail}"[:300]))
    click.echo(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    return 0 if counts["right"] and not (counts["wrong"] or counts["error"]) else MISMATCH


def exit_status(arguments: Sequence[str] | None = None) -> int:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: display.warning(str(message))
            return int(commands.main(arguments, prog_name="tensorweld", standalone_mode=False) or 0)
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
