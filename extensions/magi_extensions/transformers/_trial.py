"""Trial runs that find out whether a model's code is right on a rank's share of the tokens, whatever the model's type.

A rank holds scattered tokens of several documents. So outside attention, a token's result may depend only on that token
and its position id. The trial runs a weightless copy of the model with an attention that keeps tokens apart, changes
what must not matter, and names the first module whose output changes. It sends nothing, and leaves the model as it is.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from magi_extensions.transformers import _hybrid, _images, _models, _positions, _router
from magi_extensions.transformers._masked_lm import MaskedLabels
from magi_extensions.transformers._models import NO_INTERFACE, Layer, NoPlanError, Refusal, inner_model, refused
from magi_extensions.transformers._sparse import ngrams
from magi_extensions.transformers._weightless import Weightless

_TOKENS = 19  # No count of heads or experts, so that a tensor's shape tells whether it has a row for each token.
_ODD = 4  # The token that a run changes.
_ID = 7  # Of all tokens. Small enough for any vocabulary, and past the usual padding ids.
_COLUMNS = 128  # About as many are kept of each output.
_TOLERANCE = 1e-3  # Of a tensor's largest entry. Rounding in fp32 stays far below it.

# What the modules returned, as [tokens, some columns], in the order of their calls, by the module's name and a count.
Outputs = dict[tuple[str, int], Tensor]


class Findings(NamedTuple):
    layers: list[Layer]
    """The kinds of attention in the model, the widest reach first. Without a trial, none is known."""
    layers_beside: dict[str, list[Layer]]
    """Those in a batch that has the input of this name, which marks image spans."""
    counts_padding: bool
    """Whether, without position_ids, a row's positions count from its start rather than from its first real token."""
    loss_refusal: str | None
    """Why the model's own loss would be wrong, if it would."""
    is_hybrid: bool
    """Whether its layers may hold convolutions or recurrences, and so take a `Mixer`."""
    attention_gets_mixer: bool
    """Whether the `Mixer` reaches every attention layer too, which can then tell if a call has lost it."""
    router_refusal: str | None
    """Why its router's loss would be wrong, if it would."""
    rotates_by_length: bool
    """Whether its RoPE needs the batch's largest position."""


_found: WeakKeyDictionary[nn.Module, Findings] = WeakKeyDictionary()
# By class and configuration: the findings, and the `forward` that each class of module had in that trial.
_tried: dict[tuple[type, str], tuple[Findings, dict[type[nn.Module], object]]] = {}


def findings(model: Any) -> Findings:
    """Tries the model, unless one like it has passed. Raises if it cannot run on a share of the tokens."""
    if model not in _found:
        found = _try(model)
        _intercept(model)
        _found[model] = found
    return _found[model]


def skip_trial(model: nn.Module) -> None:
    """Makes `prepare` accept `model` without a trial, for code that the trial cannot run.

    You vouch that outside attention each token's result depends only on that token and its position id.
    """
    inner = inner_model(model)
    _found[inner] = _intercept(inner)


def _intercept(model: Any) -> Findings:
    """Hooks what needs the whole batch outside attention, and returns what is known of the model without a trial."""
    rotates_by_length = _positions.intercept_rotary(model)
    if not rotates_by_length and _positions.rotates_by_length(model.config.get_text_config()):
        raise Refusal("its RoPE follows the largest position on a rank, in no rotary module that magi knows")
    ngrams.hook_decoder_layers(model)
    router_refusal = None if _router.intercept(model) else _router.UNUSUAL
    return Findings([], {}, True, None, _hybrid.intercept(model), False, router_refusal, rotates_by_length)


def _try(model: Any) -> Findings:
    # A user's subclass may need further arguments, and then its base stands in. Some kernels run only on the GPU.
    classes = [cls for cls in type(model).__mro__ if _is_model(cls)]
    devices = dict.fromkeys([torch.device("cpu"), *(x.device for x in model.parameters() if x.is_cuda)])
    key = classes[0], model.config.to_json_string(use_diff=False)
    if key in _tried and all(cls.forward is forward for cls, forward in _tried[key][1].items()):
        return _tried[key][0]
    errors = []
    for cls in classes:
        for device in devices:
            try:
                with (
                    torch.random.fork_rng([device] if device.type == "cuda" else []),
                    torch.inference_mode(False),
                    torch.no_grad(),
                    torch.autocast(device.type, enabled=False),
                    device,
                ):
                    copy = Weightless(cls, model, device)
                    _tried[key] = _Trial(copy).findings(), {type(x): type(x).forward for x in copy.model.modules()}
                    return _tried[key][0]
            except NoPlanError:
                reason = "its layers do not pass their keyword arguments on to attention, so no plan can reach it"
                raise refused(model, reason) from None
            except Refusal as error:
                raise refused(model, str(error)) from None
            except Exception as error:
                errors.append(error)
    raise refused(
        model,
        f"a trial run on text alone failed with {errors[0]!r}. If the model itself runs on text alone, see "
        "skip_trial in docs/transformers.md",
    ) from errors[0]


def _is_model(cls: type) -> bool:
    is_abstract = getattr(cls, "forward", None) is nn.Module.forward
    return issubclass(cls, PreTrainedModel) and not issubclass(cls, FSDPModule) and not is_abstract


class _Trial:
    """It takes the place of a `Share` in the model's keyword arguments."""

    _columns, _router_refusal, _awaits_rotary = (), None, False

    def __init__(self, copy: Weightless) -> None:
        self._copy, self._model = copy, copy.model.train()
        # Tokens that are alike go to the same few experts, which keeps a run short, and overflows any capacity.
        self._ids, self._places = torch.full((1, _TOKENS), _ID), torch.arange(_TOKENS)[None]
        self._known = _intercept(self._model)
        self._mixer = {_hybrid.KEYWORD: _hybrid.Mixer()} if self._known.is_hybrid else {}
        limit = getattr(self._model.config.get_text_config(), "max_position_embeddings", None) or _TOKENS
        self._positions, self._largest_position = self._places, torch.tensor(limit - 1)
        self._layers: set[Layer] = set()
        family = _images.family_of(self._model)
        self._span_types = family.span_types if family else None
        self._knows_spans = self._span_types is not None
        self._outputs: Outputs = {}
        self._running: list[str] = []
        self._attention_gets_mixer = True
        self._has_loss = False  # Whether the model's own loss is right.
        for path, module in self._model.named_modules():
            name = f"{path} ({type(module).__name__})" if path else "forward"
            setattr(module, _models.ON_TRIAL, True)
            module.register_forward_pre_hook(functools.partial(self._enter, name))
            module.register_forward_hook(self._leave)

    def findings(self) -> Findings:
        usual = self._run()
        if not self._layers:
            raise Refusal(NO_INTERFACE)
        if name := _first_change(usual, usual, but=_ODD):
            raise FloatingPointError(f"{name} returns NaN under random weights")
        self._check_tokens_stay_apart(usual)
        self._check_positions(usual)
        return self._known._replace(
            layers=sorted(self._layers, key=_widest_first),
            attention_gets_mixer=self._attention_gets_mixer,
            counts_padding=self._counts_padding(),
            loss_refusal=self._loss_refusal(),
            router_refusal=self._refusal_of_router(),
            layers_beside=self._layers_beside_spans(),
        )

    def _layers_beside_spans(self) -> dict[str, list[Layer]]:
        if self._span_types is None:
            return {}
        name, self._layers = self._span_types[0], set()
        self._call(**{name: torch.zeros_like(self._ids)})
        return {name: sorted(self._layers, key=_widest_first)}

    def _check_tokens_stay_apart(self, usual: Outputs) -> None:
        """The odd token gets another id, and NaN as its embedding, which passes even through a weight of 0."""
        is_odd = self._places == _ODD
        with self._model.get_input_embeddings().register_forward_hook(
            lambda module, inputs, x: x.masked_fill(is_odd[..., None], math.nan), prepend=True
        ):
            changed = self._run(input_ids=self._ids + is_odd)
        if name := _first_change(usual, changed, but=_ODD):
            raise Refusal(f"its {name} mixes tokens outside attention, and so needs them all, in order")

    def _check_positions(self, usual: Outputs) -> None:
        alike = self._run(position_ids=torch.full_like(self._places, _ODD))
        if name := _first_change({key: x[_ODD].expand_as(x) for key, x in alike.items()}, alike, but=_ODD):
            raise Refusal(f"its {name} goes by a token's place in the input, and not by position_ids alone")

        if name := _first_change(usual, self._run(position_ids=None), but=_ODD):
            raise Refusal(f"its {name} counts positions from a padding index or another offset, and not from 0")

        far = self._places.masked_fill(self._places == _ODD, self._largest_position)
        if name := _first_change(usual, self._run(position_ids=far), but=_ODD):
            raise Refusal(f"its {name} depends on the largest position in the input, which differs between ranks")

    def _counts_padding(self) -> bool:
        mask = (self._places > 0).long()  # The first token is padding.
        own = self._run(attention_mask=mask, position_ids=None)
        for counts_padding, positions in (True, self._places), (False, self._places - mask):
            if not (name := _first_change(own, self._run(attention_mask=mask, position_ids=positions), but=0)):
                return counts_padding
        raise Refusal(f"its {name} counts a padded row's positions neither from its start nor from its first token")

    def _loss_refusal(self) -> str | None:
        try:
            outputs = self._call(**self._labels(), output_router_logits=False)
        except (IndexError, RuntimeError, ValueError):  # On the empty labels.
            return "its loss ignores shift_labels, and would shift the labels within a rank"
        if getattr(outputs, "loss", None):  # What is divided by num_items_in_batch is 0.
            return "its loss has a term that is not divided by num_items_in_batch, and so goes by one rank's tokens"
        self._has_loss = True
        return None

    def _refusal_of_router(self) -> str | None:
        """With `router_loss` at 0, whatever the router adds is a loss that magi does not compute."""
        try:
            outputs = self._call(**self._labels() if self._has_loss else {}, output_router_logits=True)
        except Exception as error:
            return f"a trial run with output_router_logits failed with {error!r}"
        losses = [getattr(outputs, name, None) for name in ("loss", "aux_loss", "z_loss")]
        return _router.UNUSUAL if any(losses) else None

    def router_loss(self, router_logits: Sequence[Tensor], top_k: int) -> Tensor:
        return router_logits[0].new_zeros(())

    def _labels(self) -> dict[str, object]:
        if _models.is_masked_lm(type(self._model)):
            return {"labels": MaskedLabels.of(self._ids, math.inf), "num_items_in_batch": math.inf}
        return {"labels": self._ids[:, :0], "shift_labels": self._ids, "num_items_in_batch": math.inf}

    def _run(self, **changes: object) -> Outputs:
        self._call(**changes)
        return self._outputs

    def _call(self, **changes: Any) -> Any:
        self._outputs = {}
        inputs = {"input_ids": self._ids, "attention_mask": self._ids > 0, "position_ids": self._places} | changes
        inputs["attention_mask"] = _models.prepared_mask(inputs["attention_mask"])
        self._positions = self._places if inputs["position_ids"] is None else inputs["position_ids"]
        with self._copy:
            return self._model(**inputs, **self._mixer, use_cache=False, magi_share=self)

    def _note_mixer(self, has_arrived: bool) -> None:
        self._attention_gets_mixer &= has_arrived

    def _plan_for(self, layer: Layer) -> None:
        self._layers.add(layer)

    def _attend(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor, **options: object) -> Tensor:
        """As if each token saw only itself."""
        if not len(q) == len(k) == _TOKENS:
            raise Refusal(f"its {self._running[-1]} turns {_TOKENS} tokens into {len(q)} queries and {len(k)} keys")
        self._plan_for(layer)
        self._record(self._running[-1], (q[None], k[None], v[None]))
        return v.repeat_interleave(q.shape[1] // v.shape[1], 1)

    def _enter(self, name: str, module: nn.Module, inputs: object) -> None:
        self._running.append(name)

    def _leave(self, module: nn.Module, inputs: object, outputs: object) -> None:
        self._record(self._running.pop(), outputs)

    def _record(self, name: str, outputs: object) -> None:
        for x in tree_leaves(outputs):
            if isinstance(x, Tensor) and x.is_floating_point() and x.shape[:2] == (1, _TOKENS):
                count = next(count for count in range(len(self._outputs) + 1) if (name, count) not in self._outputs)
                rows = x.reshape(_TOKENS, -1)
                self._outputs[name, count] = rows[:, :: rows.shape[1] // _COLUMNS | 1].clone()


def _widest_first(layer: Layer) -> tuple[object, ...]:
    """Of two that reach equally far, one with an indexer is first: sparse models have few dense layers."""
    back, ahead, chunk = (math.inf if x is None else x for x in layer.reach[:3])
    reach = -min(back, chunk), -ahead, -back, -chunk, layer.reach.in_span is None
    return *reach, layer.sparsity.indexer is None, layer.heads, layer.head_dim, layer.sparsity.block or 0


def _first_change(before: Outputs, after: Outputs, *, but: int) -> str | None:
    """The first module whose output differs at any token but one."""
    others = torch.arange(_TOKENS) != but
    for key, x in before.items():
        if key in after and after[key].shape == x.shape:
            old, new = x[others], after[key][others]
            bound = _TOLERANCE * float(old.nan_to_num(0, 0, 0).abs().max())
            if not torch.allclose(old, new, rtol=0, atol=bound):
                return key[0]
    return None
