"""A pytest plugin that prints each failure as it happens, so that a run that is cut short loses no traceback."""

from typing import Any

import pytest


class _Printer:
    def __init__(self, terminal: Any) -> None:
        self.terminal = terminal

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.failed:
            self.terminal.write(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n", flush=True)

    pytest_collectreport = pytest_runtest_logreport


def pytest_sessionstart(session: pytest.Session) -> None:
    if not hasattr(session.config, "workerinput"):  # xdist's workers send their reports to the main process
        plugins = session.config.pluginmanager
        plugins.register(_Printer(plugins.get_plugin("terminalreporter")))
