"""The mask that a sparse layer gets from transformers 5.26 on: for each token, the count of real tokens up to it.

A model makes it with `create_compression_mask`, which never calls magi's mask function. So that gets a wrapper, which
returns a `ModelMask` as the mask function does.
"""

import functools
from types import ModuleType
from typing import Any

from torch import Tensor
from transformers import masking_utils

from magi_extensions.transformers._model_masks import ModelMask, Rows
from magi_extensions.transformers._models import IMPLEMENTATION, Reach, Refusal, is_prepared

_FUNCTION = "create_compression_mask"
MASKS_ARE_COUNTS = hasattr(masking_utils, _FUNCTION)


class _CountedRows(Rows):
    """Its tensor is the counts, for the layer's own code in a call without `prepare`."""

    def __init__(self, counts: Tensor) -> None:
        super().__init__({})
        self._tensor = counts


def intercept(code: ModuleType) -> None:
    own = getattr(code, _FUNCTION)

    @functools.wraps(own)
    def create(config: Any, inputs_embeds: Tensor, attention_mask: Any, *args: Any, **kwargs: Any) -> Any:
        if config._attn_implementation != IMPLEMENTATION:
            return own(config, inputs_embeds, attention_mask, *args, **kwargs)
        if not is_prepared(attention_mask):
            return ModelMask(Reach(), None, _CountedRows(own(config, inputs_embeds, attention_mask, *args, **kwargs)))
        if not getattr(config, "is_causal", True):
            raise Refusal(
                "from transformers 5.26 on, its indexer picks only earlier tokens, and so needs is_causal=True"
            )
        return ModelMask(Reach(), None, None)

    setattr(code, _FUNCTION, create)
