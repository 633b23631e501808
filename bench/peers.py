"""The table of peers: each one's title, how it is called, and the sections that it takes part in.

A peer makes, for a problem, a function of that problem's inputs. One that is not installed
raises ImportError. Those named flash... are ours, and their output is checked.
"""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import flash_ref

from .cases import SECTIONS
from .problems import Attention, Function, Softmax, is_visible


def seq_first(function: Callable[..., Any], packed: bool) -> Function:
    """Adapts a function of [batch, seq, heads, dim], or if packed of [tokens, heads, dim]."""

    def heads_first(*qkv: Tensor) -> Tensor:
        inputs = [x.transpose(1, 2) for x in qkv]
        output = function(*(x.squeeze(0) if packed else x for x in inputs))
        o: Tensor = output[0] if isinstance(output, tuple) else output
        return (o.unsqueeze(0) if packed else o).transpose(1, 2)

    return heads_first


def ours(p: Attention | Softmax, backend: str = "auto") -> Function:
    if isinstance(p, Softmax):
        return partial(flash_ref.masked_softmax, hidden=p.hidden, scale=p.SCALE)
    if p.visible is not None or p.case.section == "overhead":
        return partial(flash_ref.scaled_dot_product_attention, attn_mask=p.visible)
    options = p.options | {"ranges": p.ranges, "bias": p.bias, "backend": backend}
    return seq_first(partial(flash_ref.attention, **options), p.starts is not None)


def without_bias(p: Attention) -> Function:
    return seq_first(partial(flash_ref.attention, **p.options), False)


def flash_attention(name: str, p: Attention) -> Function:
    """FlashAttention-3 and FlashAttention-4 give their arguments the same names."""
    module = import_module(name)
    if p.starts is None:
        return seq_first(partial(module.flash_attn_func, **p.options), False)
    longest = {"max_seqlen_q": p.case.seq, "max_seqlen_k": p.case.seq}
    return seq_first(partial(module.flash_attn_varlen_func, **p.options, **longest), True)


def pytorch(p: Attention) -> Function:
    return partial(
        torch.nn.functional.scaled_dot_product_attention,
        attn_mask=p.visible if p.bias is None else p.bias.to(p.dtype),
        is_causal=p.causal,
        enable_gqa=p.case.heads != p.case.kv_heads,
    )


def sdpa(backend: SDPBackend, p: Attention) -> Function:
    if p.starts is None:
        return sdpa_kernel(backend)(pytorch(p))
    # PyTorch's FA2 takes packed sequences only this way.
    rest = p.starts, p.starts, p.case.seq, p.case.seq, 0.0, p.causal, False
    return seq_first(lambda *qkv: torch.ops.aten._flash_attention_forward(*qkv, *rest), True)


@cache
def compiled_flex(seq: int, device: str) -> tuple[Callable[..., Any], Function, list[Tensor]]:
    """The mask is data, so that one compilation serves every pattern."""
    columns = [torch.zeros(seq, dtype=torch.int32, device=device) for _ in range(4)]

    def visible(_batch: Tensor, _head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return is_visible(columns, i, j)

    return torch.compile(flex_attention, dynamic=False), visible, columns


def flex(p: Attention, on_fa4: bool = False) -> Function:
    """Its block mask is built here, untimed. Ours is built inside the call."""
    if on_fa4:
        import_module("flash_attn.cute")
    function, visible, columns = compiled_flex(p.case.seq, p.device)
    for stored, column in zip(columns, p.columns(), strict=True):
        stored.copy_(column)
    blocks = create_block_mask(visible, None, None, p.case.seq, p.case.seq, p.device)
    options = {"BACKEND": "FLASH"} if on_fa4 else None
    return partial(function, block_mask=blocks, kernel_options=options)


def by_hand(p: Attention) -> Function:
    hidden = ~p.visible_to(p.positions)

    def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores: Tensor = q @ k.mT * p.case.dim**-0.5
        return (scores.masked_fill(hidden, -torch.inf) if p.causal else scores).softmax(-1) @ v

    return attention


def unfused(p: Softmax) -> Function:
    return lambda x: (x * p.SCALE).masked_fill(p.hidden, -10000.0).softmax(-1)


def compiled(p: Softmax) -> Function:
    return torch.compile(unfused(p), dynamic=False)


fa3 = partial(flash_attention, "flash_attn_interface")
fa4 = partial(flash_attention, "flash_attn.cute")
cudnn = partial(sdpa, SDPBackend.CUDNN_ATTENTION)
fa2 = partial(sdpa, SDPBackend.FLASH_ATTENTION)
efficient = partial(sdpa, SDPBackend.EFFICIENT_ATTENTION)


class Peer(NamedTuple):
    title: str
    function_for: Callable[[Any], Function]
    sections: str  # separated by spaces


PEERS = {
    "flash": Peer("flash", ours, " ".join(SECTIONS.keys() - {"portable"})),
    "flash-cuda": Peer("flash, cuda back end", partial(ours, backend="cuda"), "dense portable"),
    "flash-no-bias": Peer("flash, no bias", without_bias, "alibi bias"),
    "fa3": Peer("FA3", fa3, "dense models trained crowded decode packed deterministic"),
    "fa4": Peer("FA4", fa4, "dense models trained"),
    "cudnn": Peer("cuDNN", cudnn, "dense models trained crowded decode dense-mask bias off-grid"),
    "fa2": Peer("FA2", fa2, "dense models decode packed portable off-grid"),
    "flex-fa4": Peer("FlexAttention on FA4", partial(flex, on_fa4=True), "masks"),
    "flex": Peer("FlexAttention", flex, "masks"),
    "compiled": Peer("torch.compile", compiled, "softmax"),
    "eager": Peer("PyTorch, eager", unfused, "softmax"),
    "efficient": Peer("PyTorch, memory-efficient", efficient, "dense-mask fp32"),
    "by-hand": Peer("PyTorch, by hand", by_hand, "fp32"),
    "pytorch": Peer("PyTorch", pytorch, "cpu cpu-decode overhead"),
}


def is_ours(name: str) -> bool:
    return name.startswith("flash")
