"""Runs the attention kernels' tests under compute-sanitizer. It is also the pytest plugin that those runs load.

Under the sanitizer a process's GPU memory grows from test to test, by gigabytes for some. So a run stops while there
is still room, and a new process takes over. The tool puts its errors in the exit status only if the program has
succeeded, so a run that hands over exits with 0, and says in a file how it ended.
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
# No CUDA graph can be captured there, since torch's allocator is off.
SUITES = {
    "hopper": (
        [
            "tests/kernels/test_hopper.py",
            "tests/kernels/test_hopper_softcap.py",
            "tests/test_quantize.py",
            "tests/test_independence.py",
            "tests/test_varlen.py",
            "tests/kernels/test_mask_heads.py",
            "tests/kernels/test_picked.py",
            "tests/kernels/test_tile64.py",
            "tests/kernels/test_wide.py",
            "tests/kernels/test_wide_paged.py",
            "tests/kernels/test_hopper_gather.py",
            "tests/test_latent.py",
            "-khopper and not plan and not graph",
        ],
        ["kns=magi"],
    ),
    "ampere": (["tests/kernels/test_ampere.py", "tests/kernels/test_ampere_8bit.py"], ["kns=magi"]),
    "triton": (
        [
            "tests/kernels/test_triton.py",
            "tests/kernels/test_picked.py::test_triton",
            "tests/kernels/test_gather_kernels.py",
        ],
        [
            f"kne={name}"
            for name in (
                "attend",
                "combine",
                "query_gradients",
                "key_gradients",
                "attend_gathered",
                "gathered_gradients",
            )
        ],
    ),
    "inverted": (
        ["tests/kernels/test_inverted_kernels.py", "-knot full_size and not graph"],
        ["kns=_visits", "kns=inverted", "kne=add_shares", "kne=row_statistics"],
    ),
    "indexer": (
        ["tests/kernels/test_indexer.py", "tests/kernels/test_picked_kernels.py", "-knot full_size"],
        [f"kne={name}" for name in ("score_tiles", "list_keys", "sum_heads", "score_gradients")],
    ),
    "paged": (
        ["tests/test_paged.py", "-knot assert and not graph"],
        [f"kne={name}" for name in ("build_paged", "attend_paged", "combine_paged")],
    ),
}
LEAST_FREE_BYTES = 32 << 30


def pytest_addoption(parser):
    parser.addoption("--progress", type=Path, help="a folder with the tests that have passed, and how the run ended")


def pytest_collection_modifyitems(config, items):
    passed = set((config.getoption("progress") / "passed").read_text().splitlines())
    items[:] = [item for item in items if item.nodeid not in passed]


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped:
        pytest.exit(f"{item.nodeid} was skipped, so nothing was checked: {report.longrepr[2]}", 1)
    if call.when == "call" and report.passed:
        with (item.config.getoption("progress") / "passed").open("a") as file:
            print(item.nodeid, file=file)
    elif call.when == "teardown" and report.passed and not item.session.testsfailed:
        end = item.config.getoption("progress") / "end"
        if item is item.session.items[-1]:
            end.write_text("done")
        elif torch.cuda.mem_get_info()[0] < LEAST_FREE_BYTES:
            end.write_text("hand over")
            pytest.exit("GPU memory runs low", 0)
    return report


def run(tool, tests, kernels):
    """Whether every test has passed with no report from the tool, and how many have passed."""
    command = ["compute-sanitizer", "--tool", tool, "--report-api-errors", "no", "--error-exitcode", "9"]
    command += [word for kernel in kernels for word in ("--kernel-name", kernel)]
    # Torch's large blocks would hide a stray access.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    with tempfile.TemporaryDirectory() as progress:
        passed, end = Path(progress, "passed"), Path(progress, "end")
        passed.touch()
        command += [sys.executable, "-m", "pytest", "-p", "tests.sanitize", f"--progress={progress}"]
        command += ["-qx", "-m", "gpu", *tests]
        while True:
            end.write_text("cut short")
            status = subprocess.run(command, env=environment, check=False).returncode
            if status or end.read_text() != "hand over":
                return status == 0 and end.read_text() == "done", len(passed.read_text().splitlines())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    options = parser.parse_args()
    if not shutil.which("compute-sanitizer"):
        parser.error("compute-sanitizer is not on the path; it comes with the CUDA toolkit")
    results = {(tool, suite): run(tool, *SUITES[suite]) for suite in options.suites for tool in options.tools}
    for (tool, suite), (clean, count) in results.items():
        print(f"{tool}, {suite}: {'clean in' if clean else 'failed after'} {count} tests")
    return int(not all(clean for clean, _ in results.values()))


if __name__ == "__main__":
    sys.exit(main())
