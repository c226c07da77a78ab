"""Tiny random sparse models, which pick only a few of a test document's keys."""

import torch
from packaging.version import Version

from tests.extensions import hybrid_models as hybrid
from tests.extensions import tiny_models as tiny

# This release rewrote the sparse layers. They pick by counts of real tokens, where they had a mask of all pairs.
IS_REWRITTEN = Version(tiny.transformers.__version__) >= Version("5.26")
# With few heads, relu would make many scores tie at 0, and the models break ties in no fixed way.
INDEXER = {"index_n_heads": 32, "index_head_dim": 16, "index_topk": 6}
LATENT = {
    **hybrid.EXPERTS,
    **INDEXER,
    "num_key_value_heads": 4,
    "head_dim": 8,
    "q_lora_rank": 16,
    "kv_lora_rank": 24,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
    "v_head_dim": 20,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
FAMILIES = {
    "deepseek_v32": LATENT,
    "glm_moe_dsa": {**LATENT, "num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
    "deepseek_v4": {
        **hybrid.EXPERTS,
        **INDEXER,
        "num_hidden_layers": 3,
        "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention", "sliding_attention"],
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
        "index_topk": 3,
        "sliding_window": 5,
        "num_key_value_heads": 1,
        "partial_rotary_factor": 0.5,
        "q_lora_rank": 16,
        "o_groups": 2,
        "o_lora_rank": 8,
        "n_routed_experts": 4,
        "hc_mult": 2,
        "hc_sinkhorn_iters": 2,
    },
    "minimax_m3_vl_text": {
        **tiny.EXPERTS,
        "num_hidden_layers": 3,
        "layer_types": ["full_attention", "minimax_m3_sparse", "minimax_m3_sparse"],
        "mlp_layer_types": ["dense", "sparse", "dense"],
        "num_local_experts": 3,
        "dense_intermediate_size": 32,
        "shared_intermediate_size": 16,
        "index_n_heads": 2,
        "index_head_dim": 16,
        "index_block_size": 4,
        "index_topk_blocks": 3,
    },
    "qwen4_exp_text": {
        **hybrid.DELTA_NET_EXPERTS,
        "indexer_n_heads": 32,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 4,
        "hc_count": 2,
        "hc_lowrank": 8,
        "ple_layer_ids": [1, 3],
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 50,
        "eos_token_id": 7,  # Documents hold it too, and n-grams restart after it.
    },
}


def model(family, attention="magi", **changes):
    result = tiny.model(family, attention, **FAMILIES[family] | {"use_cache": False} | changes)
    for name, x in result.named_parameters():
        if name.endswith("A_log"):  # Models start with decays that forget within a few tokens.
            torch.nn.init.uniform_(x, -5, -3)
        elif not x.any():  # Sinks, the pooling's biases and the PLE's convolution start at 0.
            torch.nn.init.normal_(x, std=0.3)
    return result.train()
