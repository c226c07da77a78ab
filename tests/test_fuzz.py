"""The first of the long run's cases, and that it notices a wrong result."""

import math

from magi.kernels import torch_backend
from tests import fuzz


def test_the_first_cases_match(device):
    seeds = [seed for seed in range(24) if fuzz.backend_of(seed, device) != "triton"]
    counts = fuzz.run(seeds, device, math.inf)
    assert "failed" not in counts and counts.total() == len(seeds)


def test_a_wrong_gradient_is_counted_and_its_seed_is_named(monkeypatch, capsys):
    monkeypatch.setattr(torch_backend.Backward, "finish", lambda self: (self.dq + 1).to(self.q.dtype))
    assert fuzz.run([3, 4], "cpu", math.inf) == {"torch": 2, "failed": 2}
    assert "seed 4, torch: AssertionError: dq " in capsys.readouterr().out
