"""DeepSeek V4: one key, which is also the value, for each token of a window and for each earlier block of tokens.

A compressed sparse layer picks among the blocks' keys, and a heavily compressed one sees them all. The window and the
blocks have a plan and a call each, and the two results are merged.
"""

from typing import Any

import torch
from torch import Tensor

import magi
from magi_extensions.transformers._models import Layer, Refusal, Sparsity
from magi_extensions.transformers._positions import rotates_by_length
from magi_extensions.transformers._sparse.blocks import Blocks
from magi_extensions.transformers._sparse.layer import Picks, SparseLayer

_POOLED_ROPE = "compress"  # The name of the rotary tables of the compressors and the indexer.


class DeepseekV4(SparseLayer):
    @staticmethod
    def mask_of_tokens(attention_mask: object) -> object:
        """From transformers 5.26 on, the window's mask comes in a dictionary, beside the compressors' counts."""
        return attention_mask["sliding_attention"] if isinstance(attention_mask, dict) else attention_mask

    def layers(self) -> list[Layer]:
        """The window's, and then that of the blocks, which reach back through the document and so set the balance."""
        module, compressor = self.module, self.module.compressor
        window = Layer(self.reach, (module.num_heads, 1), (module.head_dim, module.head_dim))
        if compressor is None:
            return [window]
        if rotates_by_length(module.config):
            raise Refusal("the RoPE of its pooled keys follows their largest position, which differs between ranks")
        sparsity = Sparsity(block=compressor.compress_rate, pools=True)
        if indexer := getattr(compressor, "indexer", None):
            # The plan counts pairs of tokens, and the indexer scores only one key for each block.
            work = indexer.num_heads, max(indexer.head_dim // compressor.compress_rate, 1)
            sparsity = sparsity._replace(picks=module.sliding_window + indexer.index_topk, indexer=work)
        return [window, window._replace(reach=self.reach._replace(back=None), sparsity=sparsity)]

    def forward(self) -> Tensor:
        module, (window, *pooling) = self.module, self.layers()
        cos, sin = self.rotary_tables[module.rope_layer_type]
        low_rank_q = module.q_a_norm(module.q_a_proj(self.hidden))
        q = self._rotated(module.q_b_norm(module.q_b_proj(low_rank_q).unflatten(2, (module.num_heads, -1))), cos, sin)
        k = self._rotated(module.kv_norm(module.kv_proj(self.hidden))[:, :, None], cos, sin)
        out, lse = self.attend(q, k, None, self.share._plan_for(window), v_dim=module.head_dim, sink=module.sinks)

        if pooling:
            blocks = self.share._blocks_for(*pooling)
            picks = self._picks(low_rank_q, blocks) if getattr(module.compressor, "indexer", None) else None
            pooled_k = self._pooled(module.compressor, self.hidden, blocks)
            out, _ = magi.merge(out, lse, *self.attend(q, pooled_k, None, blocks.pooled, picks, v_dim=module.head_dim))

        # The values were rotated as keys, so the output is rotated back by the query's position.
        groups = self._rotated(out, cos, -sin).flatten(2).unflatten(2, (module.config.o_groups, -1))
        hidden: Tensor = module.o_b_proj(module.o_a_proj(groups).flatten(2))
        return hidden

    def _picks(self, low_rank_q: Tensor, blocks: Blocks) -> Picks:
        indexer, hidden = self.module.compressor.indexer, self.hidden.detach()
        with self.indexing():
            q = indexer.q_b_proj(low_rank_q.detach()).unflatten(2, (indexer.num_heads, -1))
            q, k = self._rotated(q, *self.rotary_tables[_POOLED_ROPE]), self._pooled(indexer, hidden, blocks)
            scorer, top_k = indexer.scorer, {"picks": indexer.index_topk}
            scale = scorer.softmax_scale * scorer.weights_scaling
            return self.pick(q, k, blocks.pooled, scale=scale, top_k=top_k, weights=scorer.weights_proj(hidden))

    def _pooled(self, compressor: Any, hidden: Tensor, blocks: Blocks) -> Tensor:
        """[1, this rank's blocks, 1, dim]: in each column, the mean of a block's rows under the softmax of their gates.

        If the projections have twice the dim, their first half is pooled into the next block's key.
        """
        rows = torch.stack([compressor.kv_proj(hidden), compressor.gate_proj(hidden)], 2)
        dim, bias = compressor.head_dim, compressor.position_bias
        values, gates = blocks.pooled.to_keys(rows[..., -dim:], blocks.tokens, dim=1).unbind(3)
        gates = gates + bias[:, -dim:]
        if rows.shape[3] > dim:
            values_before, gates_before = blocks.pooled.to_keys(rows[..., :dim], blocks.tokens_before, dim=1).unbind(3)
            has_none = blocks.is_first(hidden.device)[..., None, None]
            values = torch.cat([values_before, values], 2)
            gates = torch.cat([(gates_before + bias[:, :dim]).masked_fill(has_none, -torch.inf), gates], 2)
        k = compressor.kv_norm((values * gates.softmax(2, dtype=torch.float32).to(values.dtype)).sum(2))
        tables = compressor.rotary_emb(k, blocks.positions(k.device), layer_type=_POOLED_ROPE)
        return self._rotated(k[:, :, None], *tables)

    def _rotated(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        rotated: Tensor = self.code.apply_rotary_pos_emb(x, cos, sin, unsqueeze_dim=2)
        return rotated
