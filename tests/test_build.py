import os
import re
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from setuptools.errors import OptionError

ROOT = Path(__file__).parent.parent
LIBRARY = ROOT / "magi" / "lib" / "libmagi_core.so"
setup = SimpleNamespace(**runpy.run_path(str(ROOT / "setup.py")))

CLEAN = "__global__ void kernel(float* x) { x[threadIdx.x] += 1; }"
# 64 values are alive at once, in 32 registers.
SPILLING = """
__global__ void __launch_bounds__(1024, 2) kernel(volatile float* x) {
  float kept[64];
  for (int i = 0; i < 64; ++i) kept[i] = x[i];
  for (int i = 0; i < 64; ++i) x[i] = kept[63 - i];
}"""
# The accumulator is read before the wait.
SERIALISED = """
__global__ void kernel(float* x, unsigned long long tile) {
  float a = x[0], b = x[1], c = x[2], d = x[3];
  asm volatile("wgmma.fence.sync.aligned;");
  for (int i = 0; i < 2; ++i) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;"
                 : "+f"(a), "+f"(b), "+f"(c), "+f"(d) : "l"(tile));
    a *= 3;
  }
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
  x[0] = a + b + c + d;
}"""


@pytest.mark.parametrize("value", ["", "9.0", "9.0a", "8.0;9.0+PTX", "8.6 9.0a+PTX", "Ampere;Hopper", "8.0,9.0", "All"])
def test_architecture_lists_with_hopper_build(monkeypatch, value):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", value)
    setup.require_hopper()


@pytest.mark.parametrize("value", ["8.0", "8.9+PTX", "Ampere Ada", "10.0a;12.0", "19.0"])
def test_architecture_lists_without_hopper_skip(monkeypatch, value):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", value)
    with pytest.raises(setup.Skip, match=re.escape(value)):
        setup.require_hopper()


def toolkit(home, release):
    nvcc = home / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'\n")
    nvcc.chmod(0o755)
    return nvcc


def test_nvcc_comes_from_cudacxx_then_cuda_home_then_path(monkeypatch, tmp_path):
    monkeypatch.delenv("CUDACXX", raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "a home"))
    monkeypatch.setenv("PATH", str(tmp_path / "path" / "bin"))
    with pytest.raises(setup.Skip, match="no nvcc"):
        setup.find_nvcc()

    toolkit(tmp_path / "path", "11.8")
    with pytest.raises(setup.Skip, match=r"release 11\.8"):
        setup.find_nvcc()

    assert (str(toolkit(tmp_path / "a home", "12.10")), 12) == setup.find_nvcc()

    monkeypatch.setenv("CUDACXX", str(tmp_path / "named" / "bin" / "nvcc"))
    with pytest.raises(OptionError, match="CUDACXX is"):
        setup.find_nvcc()
    assert (str(toolkit(tmp_path / "named", "13.0")), 13) == setup.find_nvcc()


def test_nvshmem_comes_from_nvshmem_dir_or_the_wheel_that_matches_nvcc(monkeypatch, tmp_path):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    monkeypatch.delenv("NVSHMEM_DIR", raising=False)
    monkeypatch.setenv("CUDACXX", str(toolkit(tmp_path, "12.8")))
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert setup.nvshmem_wheel() == ["nvidia-nvshmem-cu12==3.4.5"]
    with pytest.raises(setup.Skip, match="nvidia-nvshmem-cu12 is not installed"):
        setup.find_nvshmem(12)

    monkeypatch.setenv("NVSHMEM_DIR", str(tmp_path))
    assert setup.nvshmem_wheel() == []
    with pytest.raises(OptionError, match=r"NVSHMEM_DIR is .* include/nvshmem\.h"):
        setup.find_nvshmem(12)
    for part in ("include/nvshmem.h", "lib/libnvshmem_device.a", "lib/libnvshmem_host.so.3"):
        (tmp_path / part).parent.mkdir(exist_ok=True)
        (tmp_path / part).touch()
    assert setup.find_nvshmem(12) == tmp_path

    monkeypatch.setenv("NVSHMEM_DIR", "")
    with pytest.raises(setup.Skip, match="empty"):
        setup.find_nvshmem(12)


def test_max_jobs_is_a_positive_number(monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "37")
    assert setup.job_count() == 37
    for value in ("0", "-1", "many"):
        monkeypatch.setenv("MAX_JOBS", value)
        with pytest.raises(OptionError, match=f"MAX_JOBS is '{value}'"):
            setup.job_count()


@pytest.mark.parametrize(
    ("source", "severity", "status", "message"),
    [
        (CLEAN, "error", 0, r"\A\Z"),
        (SPILLING, "error", 1, "error: this compiler spills registers"),
        (SERIALISED, "error", 1, "error: this compiler serialises wgmma"),
        (SERIALISED, "warning", 0, "warning: this compiler serialises wgmma"),
        ("no program", "warning", 1, "error"),
    ],
    ids=["clean", "spilling", "serialised", "serialised-warning", "broken"],
)
def test_slow_code_fails_a_strict_build_and_warns_in_others(tmp_path, source, severity, status, message):
    try:
        nvcc, _ = setup.find_nvcc()
    except setup.Skip as reason:
        pytest.skip(str(reason))
    (tmp_path / "kernel.cu").write_text(source)
    command = [nvcc, "--cubin", "-gencode=arch=compute_90a,code=sm_90a", "-Xptxas=--warn-on-spills", "kernel.cu"]
    check = [sys.executable, ROOT / "cmake" / "check_ptxas.py", severity]
    result = subprocess.run(check + command, cwd=tmp_path, capture_output=True, text=True)
    assert min(result.returncode, 1) == status
    assert re.search(message, result.stdout)


@pytest.mark.skipif(not (LIBRARY.exists() and shutil.which("readelf")), reason="needs the core library and readelf")
def test_the_core_library_is_tied_to_no_python_torch_driver_or_path():
    dynamic = subprocess.run(["readelf", "--dynamic", LIBRARY], capture_output=True, text=True, check=True).stdout
    assert "[libtvm_ffi.so]" in dynamic
    assert not re.findall(r"RPATH|RUNPATH|libpython|libtorch|libc10|libcuda", dynamic)


def build(folder, settings):
    command = [sys.executable, "setup.py", "build_ext", "--build-lib", folder]
    environment = os.environ | {"MAGI_WHEEL": ""} | settings
    # Detached, so that it does not write to the terminal.
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, start_new_session=True)


@pytest.mark.parametrize(
    ("settings", "status", "message"),
    [
        ({"TORCH_CUDA_ARCH_LIST": "8.0"}, 0, "installing without the core library"),
        ({"TORCH_CUDA_ARCH_LIST": "9.0", "CUDACXX": "absent"}, 1, "CUDACXX is 'absent'"),
        ({"MAGI_WHEEL": "absent"}, 1, "MAGI_WHEEL is 'absent'"),
    ],
)
def test_a_skip_succeeds_and_an_error_fails_and_neither_keeps_an_old_library(tmp_path, settings, status, message):
    old = tmp_path / LIBRARY.relative_to(ROOT)
    old.parent.mkdir(parents=True)
    old.touch()
    result = build(tmp_path, settings)
    assert result.returncode == status
    assert message in result.stderr
    assert not old.exists()


def test_a_named_wheel_gives_its_libraries_and_no_compiler_is_asked(tmp_path):
    wheel = tmp_path / "a wheel.whl"
    settings = {"MAGI_WHEEL": str(wheel), "CUDACXX": "absent"}
    zipfile.ZipFile(wheel, "w").close()
    result = build(tmp_path, settings)
    assert result.returncode == 1
    assert "holds no library" in result.stderr

    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("magi/lib/libmagi_core.so", "code")
    assert build(tmp_path, settings).returncode == 0
    assert {path.name: path.read_text() for path in tmp_path.glob("magi/lib/*")} == {"libmagi_core.so": "code"}
