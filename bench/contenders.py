"""For one case: its random tensors, each contender's two passes, and the check of ours."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import flash_ref
from flash_ref._judge import judge, judge_softmax

from .cases import DENSE_BIAS, PADDED, Case

SDPA_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "fa2": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
MODULES = {"fa3": "flash_attn_interface", "fa4": "flash_attn.cute"}  # not part of PyTorch
PADDING_BIAS = -65504.0  # finite, so it hides nothing by itself
SOFTMAX_SCALE, SOFTMAX_FILL = 2.0, -10000.0
CHECKED_HEADS, CHECKED_TOKENS, CHECKED_ROWS = 2, 8192, 256  # what is copied out to be checked
CHECK_EFFORT = 3e6  # about how many of those scores the check works out in float64

Function = Callable[..., Tensor]
Pass = Callable[[], Any]


def passes_of(function: Function, inputs: Sequence[Tensor], d_out: Tensor | None) -> list[Pass]:
    """The forward and, if there is an output's gradient, the backward alone."""
    if d_out is None:
        return [partial(function, *inputs)]
    leaves = [x.detach().requires_grad_() for x in inputs]
    backward = partial(torch.autograd.grad, function(*leaves), leaves, d_out, retain_graph=True)
    return [partial(function, *leaves), backward]


def spread(count: int, wanted: int) -> list[int]:
    """Up to `wanted` evenly spaced indices below `count`, the first and the last among them."""
    return sorted({i * (count - 1) // (wanted - 1) for i in range(wanted)})


def seq_first(function: Callable[..., Any], packed: bool = False) -> Function:
    """Adapts a function of [batch, seq, heads, dim], or if packed of [tokens, heads, dim]."""

    def heads_first(*qkv: Tensor) -> Tensor:
        inputs = [x.transpose(1, 2) for x in qkv]
        output = function(*(x.squeeze(0) if packed else x for x in inputs))
        o: Tensor = output[0] if isinstance(output, tuple) else output
        return (o.unsqueeze(0) if packed else o).transpose(1, 2)

    return heads_first


def is_visible(columns: Sequence[Tensor], i: Tensor, j: Tensor) -> Tensor:
    c0, c1, c2, c3 = columns
    return ~((c0[j] <= i) & (i < c1[j]) | (c2[j] <= i) & (i < c3[j]))


@cache
def compiled_flex(seq: int, device: str) -> tuple[Callable[..., Any], Function, list[Tensor]]:
    """The mask is data, so that one compilation serves all twelve patterns."""
    columns = [torch.zeros(seq, dtype=torch.int32, device=device) for _ in range(4)]

    def visible(_batch: Tensor, _head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return is_visible(columns, i, j)

    return torch.compile(flex_attention, dynamic=False), visible, columns


class Attention:
    """Tensors are [batch, heads, seq, dim] views of [batch, seq, heads, dim] memory."""

    def __init__(self, case: Case, device: str) -> None:
        self.case, self.device, self.dtype = case, device, getattr(torch, case.dtype)
        batch, seq = case.batch, case.seq
        self.starts = None
        if case.section == "packed":
            starts = [0, *accumulate(case.packed_lengths())]
            self.starts = torch.tensor(starts, dtype=torch.int32, device=device)
            batch, seq = 1, starts[-1]
        q, k = (batch, seq, case.heads), (batch, case.seq_k or seq, case.kv_heads)
        *self.qkv, d_o = (self.normal(*shape, case.dim).transpose(1, 2) for shape in (q, k, k, q))
        self.d_o = d_o if case.has_backward else None

        self.positions = torch.arange(case.seq_k or seq, dtype=torch.int32, device=device)
        self.ranges, self.causal = None, False
        if case.mask in flash_ref.PATTERNS:
            self.ranges, self.causal = flash_ref.pattern(case.mask, case.seq, device=device)
        self.visible = self.causal_with_padding() if case.mask == PADDED else None
        self.bias = self.make_bias()

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def causal_with_padding(self) -> Tensor:
        """bool [batch, 1, seq, seq], with lengths evenly spaced from seq / 2 to seq."""
        case, key = self.case, self.positions
        lengths = torch.linspace(case.seq // 2, case.seq, case.batch, device=self.device)
        return (key <= key[:, None]) & (key < lengths.view(-1, 1, 1, 1))

    def make_bias(self) -> Tensor | None:
        case, key = self.case, self.positions
        if case.mask == DENSE_BIAS:
            return self.normal(1, case.heads, case.seq, case.seq)
        if case.section == "bias":  # the last eighth of the keys are padding
            return PADDING_BIAS * (key >= case.seq * 7 // 8).repeat(case.batch, 1, 1, 1)
        if case.section == "alibi":  # slope · (j − i), less the term that is constant in a row
            head = torch.arange(1, case.heads + 1, device=self.device).view(1, -1, 1, 1)
            return torch.exp2(-8 * head / case.heads) * key
        return None

    def columns(self) -> list[Tensor]:
        """The pattern as four numbers a key: rows [c0, c1) and [c2, c3) cannot see it."""
        key = self.positions
        zero, end = torch.zeros_like(key), torch.full_like(key, len(key))
        given = [] if self.ranges is None else list(self.ranges[0, 0].unbind(-1))
        if self.causal:
            return [*[*given, end, end][:2], zero, key]
        return [given[0], end, zero, given[1]] if len(given) == 2 else given or [zero] * 4

    def visible_to(self, rows: Tensor) -> Tensor:
        """Which keys these rows see: bool [batch or 1, 1, rows, seq_k]."""
        if self.visible is not None:
            return self.visible[:, :, rows]
        visible = is_visible(self.columns(), rows[:, None], self.positions)
        if self.starts is not None:
            sequence = torch.bucketize(self.positions, self.starts, right=True)
            visible &= sequence[rows, None] == sequence
        return visible[None, None]

    def work(self) -> list[float]:
        """Each pass's FLOPs: 4·dim for each visible pair forward, and 10·dim backward."""
        case = self.case
        if self.visible is not None:
            pairs = int(self.visible.sum())
        elif self.ranges is not None:
            pairs = case.batch * int(self.visible_to(self.positions).sum())
        else:
            lengths = [case.seq] * case.batch if self.starts is None else case.packed_lengths()
            pairs = sum(n * (n + 1) // 2 if self.causal else n * (case.seq_k or n) for n in lengths)
        return [n * case.dim * case.heads * pairs for n in (4, 10)]

    def passes(self, name: str) -> list[Pass]:
        """Raises ImportError for a peer that is not installed."""
        return passes_of(self.function(name), self.qkv, self.d_o)

    def function(self, name: str) -> Function:
        if name.startswith("flash"):
            return self.ours(name)
        if name.startswith("flex"):
            return self.flex(name)
        if name in MODULES:
            return self.flash_attention(import_module(MODULES[name]))
        if name == "by-hand":
            return partial(self.by_hand, hidden=~self.visible_to(self.positions))
        if self.starts is not None:  # PyTorch's FA2, which takes packed sequences only this way
            return seq_first(self.packed_fa2, packed=True)
        return self.sdpa(name)

    def bias_for(self, name: str) -> Tensor | None:
        return None if name == "flash-no-bias" else self.bias

    def ours(self, name: str) -> Function:
        if self.visible is not None or self.case.section == "overhead":
            return partial(flash_ref.scaled_dot_product_attention, attn_mask=self.visible)
        function = partial(
            flash_ref.attention,
            causal=self.causal,
            ranges=self.ranges,
            bias=self.bias_for(name),
            cu_seqlens_q=self.starts,
            cu_seqlens_k=self.starts,
            deterministic=self.case.section == "deterministic",
            backend="cuda" if name == "flash-cuda" else "auto",
        )
        return seq_first(function, packed=self.starts is not None)

    def sdpa(self, name: str) -> Function:
        function = partial(
            scaled_dot_product_attention,
            attn_mask=self.visible if self.bias is None else self.bias.to(self.dtype),
            is_causal=self.causal,
            enable_gqa=self.case.heads != self.case.kv_heads,
        )

        def on_one_backend(*qkv: Tensor) -> Tensor:
            with sdpa_kernel(SDPA_BACKENDS[name]):
                return function(*qkv)

        return function if name == "pytorch" else on_one_backend

    def packed_fa2(self, *qkv: Tensor) -> Any:
        lengths = self.starts, self.starts, self.case.seq, self.case.seq
        return torch.ops.aten._flash_attention_forward(*qkv, *lengths, 0.0, self.causal, False)

    def flash_attention(self, module: Any) -> Function:
        """FlashAttention-3 and FlashAttention-4 give their arguments the same names."""
        options = {"causal": self.causal, "deterministic": self.case.section == "deterministic"}
        if self.starts is None:
            return seq_first(partial(module.flash_attn_func, **options))
        starts = {"cu_seqlens_q": self.starts, "cu_seqlens_k": self.starts}
        longest = {"max_seqlen_q": self.case.seq, "max_seqlen_k": self.case.seq}
        function = partial(module.flash_attn_varlen_func, **starts, **longest, **options)
        return seq_first(function, packed=True)

    def flex(self, name: str) -> Function:
        """Its block mask is built here, untimed. Ours is built inside the call."""
        options = None
        if name == "flex-fa4":
            import_module(MODULES["fa4"])
            options = {"BACKEND": "FLASH"}
        flex, visible, columns = compiled_flex(self.case.seq, self.device)
        for stored, column in zip(columns, self.columns(), strict=True):
            stored.copy_(column)
        blocks = create_block_mask(visible, None, None, self.case.seq, self.case.seq, self.device)
        return partial(flex, block_mask=blocks, kernel_options=options)

    def by_hand(self, q: Tensor, k: Tensor, v: Tensor, hidden: Tensor) -> Tensor:
        scores: Tensor = q @ k.mT * self.case.dim**-0.5
        return (scores.masked_fill(hidden, -torch.inf) if self.causal else scores).softmax(-1) @ v

    def check(self, name: str) -> str:
        """Why a contender's output is wrong, or "" if it is right.

        The whole problem runs, but dO is zero outside a sample of the rows. Every result in those
        rows, and every key's gradients, then follow from the sample alone, which is quick to judge.
        """
        q, k, v = self.qkv
        batch, kv_heads, seq_k, _ = k.shape
        batches = spread(batch, max(2, CHECKED_TOKENS // seq_k))
        rows = torch.tensor(spread(q.shape[2], CHECKED_ROWS), device=self.device)

        def some_heads(x: Tensor) -> Tensor:
            """Some batches, and in them some kv heads, each with all of its query heads."""
            if x.shape[1] > 1:
                groups = x.unflatten(1, (kv_heads, -1))
                x = groups[:, spread(kv_heads, CHECKED_HEADS)].flatten(1, 2)
            return x[batches] if len(x) > 1 else x

        def some_rows(x: Tensor) -> Tensor:
            return some_heads(x[:, :, rows] if x.shape[2] > 1 else x)

        d_o, bias = self.d_o, self.bias_for(name)
        if d_o is not None:
            d_o = torch.zeros_like(d_o).index_copy_(2, rows, d_o[:, :, rows])
        forward, *backward = passes_of(self.function(name), self.qkv, d_o)
        results = {"O": some_rows(forward())}
        if backward:
            dq, dk, dv = backward[0]()
            results |= {"dQ": some_rows(dq), "dK": some_heads(dk), "dV": some_heads(dv)}
        return judge(
            results,
            some_rows(q),
            some_heads(k),
            some_heads(v),
            None if d_o is None else some_rows(d_o),
            bias=None if bias is None else some_rows(bias),
            hidden=~some_heads(self.visible_to(rows)),
            effort=CHECK_EFFORT,
        ).failure


def unfused_softmax(x: Tensor, hidden: Tensor) -> Tensor:
    return (x * SOFTMAX_SCALE).masked_fill(hidden, SOFTMAX_FILL).softmax(-1)


class Softmax:
    def __init__(self, case: Case, device: str) -> None:
        shape, dtype = (case.batch, case.heads, case.seq, case.dim), getattr(torch, case.dtype)
        self.x, self.dy = (torch.randn(shape, device=device, dtype=dtype) for _ in range(2))
        self.hidden = torch.rand(case.batch, 1, case.seq, case.dim, device=device) < 0.5

    def work(self) -> list[float]:
        """The bytes that each pass must move."""
        return [2 * self.x.nbytes + self.hidden.nbytes, 3 * self.x.nbytes]

    def passes(self, name: str) -> list[Pass]:
        function: Function = unfused_softmax
        if name == "flash":
            function = partial(flash_ref.masked_softmax, scale=SOFTMAX_SCALE)
        if name == "compiled":
            function = torch.compile(unfused_softmax, dynamic=False)
        return passes_of(partial(function, hidden=self.hidden), [self.x], self.dy)

    def check(self, name: str) -> str:
        """Checks the last head of the last batch."""
        forward, backward = self.passes(name)
        tensors = forward(), *backward(), self.x, self.dy, self.hidden
        y, dx, x, dy, hidden = (tensor[-1:, -1:] for tensor in tensors)
        return judge_softmax(
            {"y": y, "dx": dx}, x, dy, scale=SOFTMAX_SCALE, hidden=hidden, effort=CHECK_EFFORT
        ).failure
