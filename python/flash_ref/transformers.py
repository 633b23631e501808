"""flash_ref as the attention of Hugging Face Transformers models. Importing this registers it:

    import flash_ref.transformers
    model = AutoModel.from_pretrained(..., attn_implementation=flash_ref.transformers.NAME)

It computes what "sdpa" does, except that it always keeps packed documents apart. It refuses any
model or argument that it does not understand.
"""

import inspect
import sys
import traceback
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import sdpa_mask

import flash_ref

from . import _documents

NAME = "tiled"  # Transformers takes any name with "flash" in it for the flash-attn package
INSTEAD = 'load the model with attn_implementation="eager"'

# Models hand their attention whatever arguments they were given. These leave its result alone.
IGNORED = {
    # The mask or the inputs already reflect them.
    *("sliding_window", "cache_position", "token_type_ids", "seq_idx"),
    *("max_length_q", "max_length_k"),
    # They are meant for another part of the model, or for another kernel.
    *("use_cache", "return_dict", "logits_to_keep", "labels", "shift_labels", "num_items_in_batch"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "deterministic"),
}


def _configs(config: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """A config and its parts, each with the path that leads to it."""
    yield path, config
    for name in getattr(config, "sub_configs", ()):
        yield from _configs(getattr(config, name, None), f"{path}{name}.")


def _dropout_fields(module: torch.nn.Module, dropout: float) -> list[str]:
    """The likeliest sources of a module's dropout, as paths from the whole model's config."""
    own = getattr(module, "config", None)
    callers = [frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None)]
    roots = [caller.config for caller in reversed(callers) if isinstance(caller, PreTrainedModel)]
    prefix = next((path for root in roots for path, part in _configs(root) if part is own), "")
    fields = [
        (prefix + path, name, value)
        for path, part in _configs(own)
        for name, value in getattr(part, "__dict__", {}).items()
        if "drop" in name and isinstance(value, float | int)
    ]
    read = inspect.unwrap(type(module).__init__).__code__.co_names
    fields = [field for field in fields if field[1] in read] or fields
    fields = [field for field in fields if "att" in field[1]] or fields
    fields = [field for field in fields if field[2] == dropout] or fields
    return [path + name for path, name, _ in fields]


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, seq, dim], and returns [batch, seq, heads, dim] and no weights."""
    for name, extra in extras.items():
        if extra is not None and name not in IGNORED:
            raise NotImplementedError(
                f"flash_ref has no {name}: {INSTEAD}, or add the name to"
                " flash_ref.transformers.IGNORED if it has no effect on attention"
            )
    if dropout != 0:
        fields = " and ".join(_dropout_fields(module, dropout)) or "the attention's dropout"
        raise NotImplementedError(
            f"flash_ref has no dropout: set {fields} to 0 in the model's config before loading it,"
            " or call model.eval()"
        )
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    starts = _documents.starts_by_lengths(cu_seq_lens_q, cu_seq_lens_k, query, key)
    if starts is None and is_causal:  # an encoder's positions may restart for other reasons
        starts = _documents.starts_by_position(position_ids, attention_mask, query, key)
    # A mask already holds the causal triangle, and a single new token sees the whole cache.
    is_causal = query.shape[2] > 1 and attention_mask is None and bool(is_causal)

    if position_bias is not None:
        if position_bias.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(
                "flash_ref has no gradient for position_bias: freeze the weights that make it, or"
                " run the model under torch.no_grad()"
            )
        if attention_mask is None:
            attention_mask = position_bias
        elif attention_mask.dtype == torch.bool:
            attention_mask = position_bias.where(attention_mask, -torch.inf)
        else:
            attention_mask = position_bias + attention_mask

    if starts is not None:
        out = _documents.attention((query, key, value), attention_mask, starts, scaling, is_causal)
    elif is_causal and query.shape[2] != key.shape[2] and _has_our_mask(module):
        q, k, v = (x.transpose(1, 2) for x in (query, key, value))
        out = flash_ref.attention(q, k, v, causal=True, scale=scaling, bias=attention_mask)
    else:
        out = flash_ref.scaled_dot_product_attention(
            query, key, value, attention_mask, is_causal=is_causal, scale=scaling, enable_gqa=True
        ).transpose(1, 2)
    return out.contiguous(), None


def _has_our_mask(module: torch.nn.Module) -> bool:
    return getattr(getattr(module, "config", None), "_attn_implementation", None) == NAME


def _mask(**arguments: Any) -> Tensor | None:
    """The mask of "sdpa", except that None always means that the queries are the last tokens.

    "sdpa" also leaves the mask out when they are the first tokens of a static cache. That cannot be
    told from a model that keeps only its last queries, as Gemma 4 does for `logits_to_keep`.
    """
    seq = arguments.get("q_length")
    if seq != 1 and seq != arguments["kv_length"]:
        arguments["allow_is_causal_skip"] = False
    mask: Tensor | None = sdpa_mask(**arguments)
    return mask


def _refuse_model(name: str, *_: Any, **__: Any) -> None:
    raise ValueError(
        f'{name} does not support flash_ref, which needs a model that can call "sdpa" through'
        f" AttentionInterface: {INSTEAD}"
    )


def _refuse_weights(model: Any, _: Any, arguments: dict[str, Any]) -> None:
    """Runs before a model does, since not every model tells its attention of this request."""
    if arguments.get("output_attentions") and model.config._attn_implementation == NAME:
        raise NotImplementedError(
            f"flash_ref never stores the weights that output_attentions asks for: {INSTEAD}"
        )


def _check_model(model: Any, requested_attention: str | None, *args: Any, **kwargs: Any) -> Any:
    """Transformers checks that a model suits its own attention functions, but no one else's.

    A model that does its own attention would read our mask, or the lack of one, as "hide nothing".
    """
    if requested_attention == NAME:
        names = vars(sys.modules[type(model).__module__])
        calls_us = model._can_set_attn_implementation() or "ALL_ATTENTION_FUNCTIONS" in names
        if not (model._supports_sdpa and calls_us):
            _refuse_model(type(model).__name__)
        model.register_forward_pre_hook(_refuse_weights, with_kwargs=True)
        # Some layers, such as those of SAM's encoder, look their class up by the attention's name.
        for name, table in names.items():
            if name.endswith("_CLASSES") and isinstance(table, dict) and "eager" in table:
                table[NAME] = partial(_refuse_model, f"This model's {table['eager'].__name__}")
    return _stock_check(model, requested_attention, *args, **kwargs)


AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, _mask)  # without it, padding would be visible
_stock_check = PreTrainedModel.get_correct_attn_implementation
PreTrainedModel.get_correct_attn_implementation = _check_model
