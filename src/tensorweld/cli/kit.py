"""The `test-backend` command."""

from collections import Counter

import click

from tensorweld.explain.wording import printable
from tensorweld.testing import check_backend


def run_kit(backend: str, match: str, verbose: bool) -> bool:
    counts = Counter(dict.fromkeys(("right", "unsupported", "wrong", "error"), 0))
    for outcome in check_backend(backend, match):
        counts[outcome.verdict] += 1
        if outcome.verdict != "right" and (verbose or outcome.verdict != "unsupported"):
            click.echo(printable(f"{outcome.verdict} {outcome.name}: {outcome.detail}"[:300]))
    click.echo(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    return counts["right"] > 0 and counts["wrong"] + counts["error"] == 0
