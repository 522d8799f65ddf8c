"""Settings for the whole suite."""

import gc
import os
from collections.abc import Generator

import pytest

os.environ["JAX_PLATFORMS"] = "cpu"  # Before JAX is imported: the tests compare with XLA on the CPU.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["TENSORWELD_CACHE"] = "off"  # No test reads or fills the user's own cache.
os.environ["TENSORWELD_STRICT_SIZES"] = "1"  # A fault with symbolic sizes fails, and does not specialise.
os.environ.pop("TENSORWELD_THREADS", None)


def pytest_collection_finish() -> None:
    """Collecting imports three frameworks, whose objects every full garbage collection would then visit."""
    gc.freeze()


def _handle_missing_package(report: pytest.TestReport | pytest.CollectReport) -> None:
    """Tests that need JAX skip without it. CI installs every extra, so there a skip would hide a fault."""
    if report.failed and "No module named 'jax'" in str(report.longrepr):
        report.outcome, report.longrepr = "skipped", (report.nodeid, 1, "could not import 'jax'")
    if os.environ.get("CI") and report.skipped and "could not import" in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"in CI, no package may be missing: {report.longrepr}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    _handle_missing_package(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    _handle_missing_package(report)
    return report
