"""A pytest plugin for runs that may be cut off: it prints a failure at once, and gets past a test that hangs.

Under pytest-xdist a worker that exits is replaced, and the other tests go on.
"""

import faulthandler
import os
import sys
from collections.abc import Generator

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--seconds-per-test", type=float, default=90, help="then print tracebacks, and end the process")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Supervisor(config))


class Supervisor:
    def __init__(self, config: pytest.Config) -> None:
        self._seconds = config.getoption("seconds_per_test")
        self._is_worker = hasattr(config, "workerinput")
        self._log = os.fdopen(os.dup(sys.stderr.fileno()), "w", buffering=1)  # pytest is not capturing it just now
        self._has_failed = False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        # pytest cancels this timer whenever a test fails, to make way for its debugger, so it is set for each test.
        faulthandler.dump_traceback_later(self._seconds, exit=True, file=self._log)
        try:
            return (yield)
        finally:
            faulthandler.cancel_dump_traceback_later()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._has_failed |= report.failed
        if report.failed and not self._is_worker:
            self._log.write(f"\n---- {report.nodeid} failed\n{report.longreprtext}\n")
            for title, text in report.sections:
                self._log.write(f"-- {title}\n{text}\n")

    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        has_failed, self._has_failed = self._has_failed, False
        if has_failed and self._is_worker and (error := _lasting_error()):
            self._log.write(f"\n{item.nodeid} left the GPU's context unusable, so its process ends: {error}\n")
            os._exit(1)

    def pytest_unconfigure(self) -> None:
        self._log.close()


def _lasting_error() -> Exception | None:
    """After a kernel's fault, a real driver fails every later call of that process."""
    if "pycuda.driver" not in sys.modules:
        return None
    from symgraph.backends.cuda.device import open_device
    from symgraph.backends.cuda.toolkit import CudaError

    try:
        open_device(0).synchronize()
    except CudaError as error:
        return error
    return None
