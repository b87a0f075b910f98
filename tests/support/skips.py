"""A pytest plugin for CI, where a skipped test is a check that was not made, and so fails."""

import pytest


def _fail_if_skipped(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        _, _, reason = report.longrepr
        report.outcome, report.longrepr = "failed", f"Nothing may be skipped in CI. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    # A module that needs PyTorch skips itself before its marks are read. A run that leaves those
    # marks out must let that pass, and the run that wants them collects the same modules.
    return report if "not torch" in collector.config.option.markexpr else _fail_if_skipped(report)
