"""Runs the attention kernels' tests under compute-sanitizer. It is also the pytest plugin that those runs load.

Under the sanitizer a process's GPU memory grows from test to test, by gigabytes for some. So a run stops while there
is still room, and a new process takes over.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

TOOLS = ("memcheck", "synccheck")
# Tests, and the kernels to check in them. With torch's own kernels too, synccheck stalls for minutes.
SUITES = {
    "hopper": (["tests/kernels/test_hopper.py", "tests/test_quantize.py", "-k", "hopper"], ["kns=magi"]),
    "triton": (
        ["tests/kernels/test_triton.py"],
        [f"kne={name}" for name in ("attend", "finish", "query_gradients", "key_gradients", "expand_patterns")],
    ),
}
LEAST_FREE_BYTES = 32 << 30
UNFINISHED = 75  # An exit status that neither pytest nor the sanitizer uses.


def pytest_addoption(parser):
    parser.addoption("--passed", type=Path, help="the list of the tests that have passed in earlier processes")


def pytest_collection_modifyitems(config, items):
    passed = set(config.getoption("passed").read_text().splitlines())
    items[:] = [item for item in items if item.nodeid not in passed]


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped:
        pytest.exit(f"{item.nodeid} was skipped, so nothing was checked: {report.longrepr[2]}", 1)
    if call.when == "call" and report.passed:
        with item.config.getoption("passed").open("a") as file:
            print(item.nodeid, file=file)
        if item is not item.session.items[-1] and torch.cuda.mem_get_info()[0] < LEAST_FREE_BYTES:
            pytest.exit("GPU memory runs low", UNFINISHED)
    return report


def run(tool, tests, kernels):
    """The exit status, and how many tests have passed."""
    command = ["compute-sanitizer", "--tool", tool, "--report-api-errors", "no", "--error-exitcode", "9"]
    command += [word for kernel in kernels for word in ("--kernel-name", kernel)]
    # Torch's large blocks would hide a stray access.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    with tempfile.NamedTemporaryFile("r") as passed:
        command += [sys.executable, "-m", "pytest", "-p", "tests.sanitize", f"--passed={passed.name}"]
        command += ["-qx", "-m", "gpu", *tests]
        while (status := subprocess.run(command, env=environment, check=False).returncode) == UNFINISHED:
            pass
        return status, len(passed.readlines())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    options = parser.parse_args()
    if not shutil.which("compute-sanitizer"):
        parser.error("compute-sanitizer is not on the path; it comes with the CUDA toolkit")
    results = {(tool, suite): run(tool, *SUITES[suite]) for suite in options.suites for tool in options.tools}
    for (tool, suite), (status, count) in results.items():
        print(f"{tool}, {suite}: {f'failed with status {status} after' if status else 'clean in'} {count} tests")
    return int(any(status for status, _ in results.values()))


if __name__ == "__main__":
    sys.exit(main())
