"""Wraps the `forward` of the sparse models' attention classes. With other implementations than magi it does nothing."""

import contextlib
import copy
import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any
from unittest.mock import patch

import transformers
from torch import nn
from torch.utils._pytree import tree_map_only

from magi_extensions.transformers import _unprepared
from magi_extensions.transformers._model_masks import ModelMask
from magi_extensions.transformers._models import IMPLEMENTATION, ON_TRIAL, Refusal, refused
from magi_extensions.transformers._sparse import counts, ngrams
from magi_extensions.transformers._sparse.deepseek_v4 import DeepseekV4
from magi_extensions.transformers._sparse.deepseek_v32 import DeepseekV32, Glm5
from magi_extensions.transformers._sparse.layer import SparseLayer
from magi_extensions.transformers._sparse.minimax_m3 import MiniMaxM3
from magi_extensions.transformers._sparse.qwen4_exp import Qwen4Exp

Forward = Callable[..., Any]
# The releases of transformers whose layers these follow. The trial runs none of them, and so would miss a change.
# Before adding one, read how it changes the five models, and run tests/extensions/test_transformers_sparse*.py on it.
_RELEASES = (
    *("5.17.0", "5.18.0", "5.19.0", "5.20.0", "5.20.1", "5.20.2", "5.21.0", "5.21.1", "5.22.0", "5.22.1", "5.22.2"),
    *("5.23.0", "5.24.0", "5.24.1", "5.25.0", "5.25.1", "5.26.0", "5.27.0", "5.27.1"),
)
# By the model's folder in transformers: its attention class, and what computes that.
_LAYERS: dict[str, tuple[str, type[SparseLayer]]] = {
    "deepseek_v32": ("DeepseekV32Attention", DeepseekV32),
    "glm_moe_dsa": ("GlmMoeDsaAttention", Glm5),
    "deepseek_v4": ("DeepseekV4Attention", DeepseekV4),
    "minimax_m3_vl": ("MiniMaxM3VLAttention", MiniMaxM3),
    "qwen4_exp": ("Qwen4ExpTextAttention", Qwen4Exp),
}
_FOLDERS = {f"transformers.models.{folder}.modeling_{folder}": folder for folder in _LAYERS}
# The methods that a sparse layer never calls, by the end of their class's name.
_BYPASSED = {
    "Attention": ("expand_kv",),
    "Compressor": ("forward",),
    "Indexer": ("forward", "build_block_mask", "_select_tokens"),
    "Scorer": ("forward",),
}
# The functions of a model's Python module that only those methods call, from transformers 5.26 on.
_BYPASSED_FUNCTIONS = (
    *("compress_kv", "prepare_compression_groups", "prepare_indexer_keys"),
    *("select_compression_indices", "select_indexer_tokens", "select_topk_indices"),
)


def intercept(model: nn.Module) -> None:
    for module in _FOLDERS.keys() & {cls.__module__ for cls in type(model).__mro__}:
        if transformers.__version__ not in _RELEASES:
            raise refused(
                model,
                f"it computes the sparse layers as transformers {_RELEASES[0]} to {_RELEASES[-1]} do, and those of "
                f"{transformers.__version__} may differ; install transformers=={_RELEASES[-1]}",
            )
        _intercept_in(module)


def check_bypassed_code(model: nn.Module) -> None:
    """Raises if a subclass or a patch has changed code that magi would not run. The trial's copy may lack that."""
    modules = set()
    for part in model.modules():
        for cls in (cls for cls in type(part).__mro__ if cls.__module__ in _FOLDERS):
            modules.add(cls.__module__)
            for name in (name for end, names in _BYPASSED.items() if cls.__name__.endswith(end) for name in names):
                if name in vars(cls) and getattr(part, name).__module__ != cls.__module__:
                    raise refused(model, f"its {type(part).__name__} has a {name} of its own, which magi never calls")
    for module in modules:
        for name in _BYPASSED_FUNCTIONS:
            if (function := getattr(sys.modules[module], name, None)) and function.__module__ != module:
                raise refused(model, f"{name} is patched by {function.__module__}, but magi never calls it")


@functools.cache
def _intercept_in(module: str) -> None:
    code, (name, kind) = sys.modules[module], _LAYERS[_FOLDERS[module]]
    cls = getattr(code, name)
    if cls.forward.__module__ != module:
        raise Refusal(f"{name}.forward is patched by {cls.forward.__module__}, but magi would not call it; undo that")
    cls.forward = _wrapped(cls.forward, kind, code)
    # DeepSeek V4 makes its default positions from the counts, and its layers get a `ModelMask` for their window.
    if counts.MASKS_ARE_COUNTS and kind is not DeepseekV4:
        counts.intercept(code)
    if kind is Qwen4Exp:
        ngrams.intercept(code)


def _wrapped(own: Forward, kind: type[SparseLayer], code: ModuleType) -> Forward:
    _, *names = inspect.signature(own).parameters

    @functools.wraps(own)
    def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        if module.config._attn_implementation != IMPLEMENTATION or not kind.serves(module):
            return own(module, *args, **kwargs)
        arguments = dict(zip(names, args, strict=False)) | kwargs
        if arguments.get("magi_share") is None:
            return _unplanned(own, module, kind, arguments)
        layer = kind(module, code, **arguments)
        return layer.on_trial() if hasattr(module, ON_TRIAL) else layer.outputs(layer.forward())

    return forward


def _unplanned(own: Forward, module: Any, kind: type[SparseLayer], arguments: dict[str, Any]) -> Any:
    """Without `prepare`, the model's own code puts its picks into the mask's tensor."""
    mask = arguments.get("attention_mask")
    _unprepared.check_needs_no_plan(module, kind.mask_of_tokens(mask))
    config = copy.copy(module.config)
    config._attn_implementation = kind.UNPLANNED_IMPLEMENTATION
    with contextlib.ExitStack() as stack:
        # MiniMax M3's indexer reads the implementation too. Under any but eager or sdpa, the layer would get no mask.
        for part in (module, getattr(module, "indexer", None)):
            if hasattr(part, "config"):
                stack.enter_context(patch.object(part, "config", config))
        return own(module, **arguments | {"attention_mask": tree_map_only(ModelMask, ModelMask.tensor, mask)})
