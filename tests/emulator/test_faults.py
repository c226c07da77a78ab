"""What a GPU would punish, the emulator finds: in small kernels, and in Hopper's with one thing broken."""

import pytest
import torch

from magi import Mask
from magi.kernels.hopper import heuristics
from tests.emulator import Gpu
from tests.targets import HOPPER

# Each of its threads has `at`, a word of shared memory, and `own`, a word of the tensor.
KERNEL = """
.extern .shared .align 16 .b8 bytes[];
.entry kernel(.param .u64 tensor) .maxntid 512, 1, 1 {
  .reg .b32 at, x; .reg .b64 own; .reg .pred p;
  mov.u32 at, bytes; mad.lo.u32 at, %tid.x, 4, at;
  ld.param.u64 own, [tensor]; mad.wide.u32 own, %tid.x, 4, own;
  BODY
  ret;
}
"""


def run(body, threads=32, shared_bytes=256, **settings):
    words, gpu = torch.arange(threads, dtype=torch.int32), Gpu(**settings)
    gpu.run(KERNEL.replace("BODY", body), "kernel", words, threads=threads, shared_bytes=shared_bytes)
    return words, gpu


FAULTS = {
    "outside every tensor": "ld.global.u32 x, [own + 4];",
    "not aligned to 4 bytes": "ld.global.u32 x, [own + 2];",
    "not aligned to 8 bytes": "ld.shared.v2.u32 {x, x}, [at];",
    "outside shared memory": "st.shared.u32 [at + 132], 0;",
    "not initialised": "mbarrier.arrive.shared.b64 _, [bytes];",
    r"deadlock\n.*warp 0.*bar.sync 1, 64": "bar.sync 1, 64;",
    "no thread has waited": "mbarrier.init.shared.b64 [bytes], 1; mbarrier.arrive.shared.b64 _, [bytes];",
    "lacks 1 of 33 arrivals": """mbarrier.init.shared.b64 [bytes], 33; mbarrier.arrive.shared.b64 _, [bytes];
        again: mbarrier.try_wait.parity.shared.b64 p, [bytes], 0; @!p bra again;""",
    "deadlock\n.*ld.acquire": "again: ld.acquire.gpu.global.u32 x, [own]; setp.ne.u32 p, x, 99; @p bra again;",
    "deadlock\n.*setmaxnreg": "setmaxnreg.inc.sync.aligned.u32 136;",
    "trapped": "trap;",
    "lacks this instruction": "tex.1d.v4.s32.s32 {x, x, x, x}, [own, {x}];",
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_an_error(message):
    with pytest.raises(RuntimeError, match=message):
        run(FAULTS[message])


def test_shared_memory_has_the_cap_of_its_gpu():
    run("", shared_bytes=99 * 1024, capability=(8, 9))
    with pytest.raises(RuntimeError, match="only 65536 bytes"):
        run("", shared_bytes=99 * 1024, capability=(7, 5))


@pytest.mark.parametrize("allowed", [0, 1])
def test_a_copy_ends_no_sooner_than_its_wait(allowed):
    words, _ = run(
        f"""st.shared.u32 [at], %tid.x; cp.async.ca.shared.global [at], [own], 4; cp.async.commit_group;
        cp.async.wait_group {allowed}; ld.shared.f32 x, [at]; st.global.f32 [own], x;"""
    )
    assert words.view(torch.float32).isnan().all() if allowed else words.tolist() == list(range(32))


@pytest.mark.parametrize("barrier", ["bar.sync 0;", ""])
def test_a_missing_barrier_shows(barrier):
    body = f"st.shared.u32 [at], %tid.x; {barrier} xor.b32 at, at, 128; ld.shared.u32 x, [at]; st.global.u32 [own], x;"
    wanted = [thread ^ 32 for thread in range(64)]
    assert all(run(body, threads=64, seed=seed)[0].tolist() == wanted for seed in range(4)) == bool(barrier)


def test_warps_wait_for_an_aligned_barrier_at_one_instruction():
    body = "setp.lt.u32 p, %tid.x, 32; @p {0} 1, 64; @!p {1} 1, 64;"
    run(body.format("barrier.sync", "barrier.sync"), threads=64)
    run(body.format("bar.arrive", "bar.sync"), threads=64)
    with pytest.raises(RuntimeError, match="another warp waits at another instruction"):
        run(body.format("bar.sync", "bar.sync"), threads=64)


@pytest.mark.parametrize(("stride", "conflicts"), [(0, 0), (4, 0), (8, 1), (128, 31), (132, 0)])
def test_bank_conflicts_are_counted(stride, conflicts):
    body = f"mov.u32 at, bytes; mad.lo.u32 at, %tid.x, {stride}, at; ld.shared.u32 x, [at];"
    assert run(body, shared_bytes=8192, count_conflicts=True)[1].conflicts.total() == conflicts


# A text in the PTX of Hopper's kernels, what replaces it, and the error. A wrong result says that it "is off".
MUTATIONS = {
    "no wait for wgmma": ("wgmma.wait_group.sync.aligned 0;", "", "no wait has ended|before a wait"),
    "no wait for a TMA store": ("cp.async.bulk.wait_group.read 0;", "", "before a wait has ended"),
    "no proxy fence": ("fence.proxy.async.shared::cta;", "", "no fence.proxy.async"),
    "no wait for an mbarrier": ("@!p bra again;", "", "is off|mbarrier|outside|before a wait"),
    "no cluster barrier": ("barrier.cluster.wait;", "", "not initialised|has exited"),
    "a swizzle of 64 bytes": ("0x40000040", "0x80000040", "is off|before a wait|no fence"),
    "a wrong stride": ("0x40000040", "0x40000020", "is off|before a wait|no fence"),
    "too many registers": ("inc.sync.aligned.u32 240", "inc.sync.aligned.u32 248", "deadlock"),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_broken_hopper_kernel_fails(name, monkeypatch):
    monkeypatch.setattr(heuristics, "pack_size", lambda *_: 1)  # So that the two heads form a cluster.
    *edit, message = MUTATIONS[name]
    target, mask = HOPPER._replace(device="cpu"), Mask.causal(300)
    with pytest.raises((AssertionError, RuntimeError), match=message):
        for seed in range(4):  # A race does not show in every order of warps.
            with Gpu(sms=2, seed=seed, edit=edit):
                target.check(mask, mask.to_dense(), *target.draw(mask.shape, (2, 1)))
