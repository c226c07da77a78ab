"""Each model type of transformers does what the manual's table says: a sample of them, or all under `--long`."""

import pytest

from tests import ranks
from tests.extensions import model_sweep as sweep
from tests.extensions import tiny_models as tiny

SAMPLE = {
    *("bert", "deepseek_v3", "gemma3n_text", "gpt_bigcode", "jetmoe", "mimo_v2_flash", "opt", "qwen2_5_vl"),
    *("axk2", "bart", "deepseek_v32", "doge", "gptj", "kosmos-2.5", "qwen3_next", "stablelm", "dbrx"),
    *("gemma4_unified", "llama4"),
}
REWRITE = "run `python -m tests.extensions.model_sweep` to rewrite the table"


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        cases = [case for case in sweep.CASES if metafunc.config.getoption("long") or case[1] in SAMPLE]
        metafunc.parametrize("case", cases, ids=" ".join)


def test_a_model_type_does_what_the_table_says(case):
    assert sweep.verdict(*case) == sweep.documented()[case], REWRITE


def test_the_sweep_fails_on_a_model_that_only_the_trial_keeps_out():
    with pytest.raises(ranks.RankError, match=r"(?s)_compare_packed.*AssertionError"):
        ranks.run(2, sweep.compared, "image-text", "kosmos-2.5", True)


def test_the_table_has_each_type_of_the_installed_transformers_once():
    documented = sweep.documented()
    assert sorted(documented) == sorted(sweep.CASES), REWRITE
    assert sweep.table({case: documented[case] for case in sweep.CASES}) == sweep.page_parts()[1], REWRITE
    assert {model_type for _, model_type in sweep.CASES} > SAMPLE


@pytest.mark.parametrize("model_type", ["llama", "gemma3", "gpt_oss", "deepseek_v3"])
def test_the_trial_passes_a_model_of_full_size(model_type, request):
    if model_type != "llama" and not request.config.getoption("long"):
        pytest.skip("needs --long")
    cls = sweep.model_class("text", model_type)
    assert sweep.refusal(cls, tiny.transformers.AutoConfig.for_model(model_type)) is None
