"""`qwen4_exp`: each token picks complete blocks by their mean key, and also sees its own unfinished block."""

import torch
from torch import Tensor

from magi_extensions.transformers._models import IMPLEMENTATION, Layer, Sparsity
from magi_extensions.transformers._sparse.blocks import Blocks
from magi_extensions.transformers._sparse.counts import MASKS_ARE_COUNTS
from magi_extensions.transformers._sparse.layer import Picks, SparseLayer


class Qwen4Exp(SparseLayer):
    # In transformers 5.17, its eager attention gives NaN in rows that are padded on the left. From 5.26 on, the layer
    # passes attention its picks as well as the mask, and magi's attention function refuses those.
    UNPLANNED_IMPLEMENTATION = "eager" if MASKS_ARE_COUNTS else IMPLEMENTATION

    def layers(self) -> list[Layer]:
        config, indexer, dim = self.module.config, self.module.indexer, self.module.head_dim
        size = indexer.compress_ratio
        # The plan counts pairs of tokens, and the indexer scores only one key for each block.
        work = indexer.index_n_heads, max(indexer.index_head_dim // size, 1)
        sparsity = Sparsity(indexer.token_budget + size, work, size, pools=True)
        return [Layer(self.reach, (config.num_attention_heads, config.num_key_value_heads), (dim, dim), sparsity)]

    def forward(self) -> Tensor:
        module, (layer,) = self.module, self.layers()
        plan, blocks, (heads, key_heads) = self.share._plan_for(layer), self.share._blocks_for(layer), layer.heads
        indices, logits = self._picks(blocks)
        unfinished = blocks.unfinished(indices.device).to(indices.dtype)[..., None, None]
        picks = Picks(torch.cat([indices, unfinished], 3), logits)

        q, gate = module.q_proj(self.hidden).unflatten(2, (heads, 2, -1)).unbind(3)
        k, v = (x(self.hidden).unflatten(2, (key_heads, -1)) for x in (module.k_proj, module.v_proj))
        q, k = self.code.apply_rotary_pos_emb(module.q_norm(q), module.k_norm(k), *self.rotary_tables, unsqueeze_dim=2)
        out, _ = self.attend(q.to(v.dtype), k, v, plan, picks, block=(1, blocks.edges))
        hidden: Tensor = module.o_proj((out * gate.sigmoid()).flatten(2))
        return hidden

    def _picks(self, blocks: Blocks) -> Picks:
        indexer, plan, rotate = self.module.indexer, blocks.pooled, self.code.apply_rotary_pos_emb
        with self.indexing():
            rows = indexer.index_qk_proj(self.hidden.detach()).unflatten(2, (-1, indexer.index_head_dim))
            q, k = rows.split([indexer.index_n_heads, 1], 2)
            q = rotate(indexer.q_layernorm(q), None, *self.rotary_tables, unsqueeze_dim=2).to(rows.dtype)
            k = indexer.k_layernorm(plan.to_keys(k, blocks.tokens, dim=1).float().mean(2).to(rows.dtype))
            # A block has the position of its first token.
            tables = plan.to_keys(torch.stack(self.rotary_tables), blocks.tokens[:, 0], dim=2)
            k = rotate(k, None, *tables, unsqueeze_dim=2)
            top_k = {"picks": indexer.token_budget // indexer.compress_ratio}
            return self.pick(q, k, plan, scale=indexer.index_head_dim**-0.5, top_k=top_k)
