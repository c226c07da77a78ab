"""What `backend="auto"` says when a GPU gets the torch back end."""

import warnings
from types import SimpleNamespace

import pytest

from magi.kernels import ampere, hopper, select, torch_backend, triton
from magi.kernels.interface import Options


@pytest.fixture(autouse=True)
def unwarned(monkeypatch):
    monkeypatch.setattr(hopper, "refusal", lambda q, k, v: f"q has head dim {q.dim}")
    monkeypatch.setattr(ampere, "refusal", lambda q, k, v: "it is absent")
    monkeypatch.setattr(triton, "refusal", lambda q, k, v: None)
    select.warn_of_torch.cache_clear()


def said(name, *, dim=640, is_cuda=True, quantize="int8"):
    q = SimpleNamespace(dim=dim, is_cuda=is_cuda, is_meta=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert (select.choose(name, q, q, q, Options(1.0, quantize=quantize)) is torch_backend) == bool(quantize)
    return [str(warning.message) for warning in caught]


def test_it_gives_each_set_of_reasons_once():
    (message,) = said("auto")
    assert "For 'hopper', q has head dim 640. For 'ampere', it is absent. For 'triton', it has no quantize." in message
    assert not said("auto") and said("auto", dim=1024)


def test_it_is_silent_on_a_cpu_and_where_torch_is_named_or_not_taken():
    assert not said("auto", is_cuda=False) + said("torch") + said("auto", quantize=None)
