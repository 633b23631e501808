"""For one case, each contender's two passes over the same random tensors, and the check of ours."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import flash_ref

from . import judge, patterns
from .cases import GRID_TOKENS, Case

SDPA_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "fa2": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
PADDING_BIAS = -65504.0  # finite, so no tile can be skipped
SOFTMAX_SCALE, SOFTMAX_FILL = 2.0, -10000.0


@dataclass
class Passes:
    forward: Callable[[], Any]
    backward: Callable[[], Any]
    backward_runs_forward: bool = False


@cache
def compiled_flex(seq: int) -> tuple[Callable[..., Tensor], Callable[..., Tensor], list[Tensor]]:
    """The mask is data, so that one compilation serves all twelve patterns."""
    c0, c1, c2, c3 = (torch.zeros(seq, dtype=torch.int32, device="cuda") for _ in range(4))

    def visible(_batch: Tensor, _head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return ~((c0[j] <= i) & (i < c1[j]) | (c2[j] <= i) & (i < c3[j]))

    flex: Callable[..., Any] = torch.compile(flex_attention, dynamic=False)
    return flex, visible, [c0, c1, c2, c3]


class Attention:
    """Tensors are [batch, heads, seq, dim] views of [batch, seq, heads, dim] memory."""

    def __init__(self, case: Case, device: str) -> None:
        self.case, self.scale, dtype = case, case.dim**-0.5, getattr(torch, case.dtype)
        self.inputs = [
            torch.randn(case.batch, case.seq, heads, case.dim, device=device, dtype=dtype)
            for heads in (case.heads, case.kv_heads, case.kv_heads, case.heads)
        ]
        self.inputs = [x.transpose(1, 2) for x in self.inputs]
        ranges, self.causal = patterns.pattern(case.mask, case.seq, case.seq)
        self.ranges = None if ranges is None else ranges.to(device)
        columns = patterns.four_columns(ranges, self.causal, case.seq, case.seq)
        self.columns = [column.flatten().to(device) for column in columns]
        self.rows = torch.arange(case.seq, device=device)
        self.bias = None
        if case.section == "bias":  # the last eighth of the keys are padding
            padding = self.rows >= case.seq * 7 // 8
            self.bias = PADDING_BIAS * padding.repeat(case.batch, 1, 1, 1)

    def work(self) -> list[float]:
        """Each pass's FLOPs: 4·dim for each visible pair forward, and 10·dim backward."""
        chunks = self.rows.split(judge.ROWS_AT_ONCE)
        pairs = sum(int((~patterns.is_hidden(self.columns, rows)).sum()) for rows in chunks)
        return [n * self.case.dim * self.case.batch * self.case.heads * pairs for n in (4, 10)]

    def function(self, name: str) -> Callable[..., Tensor]:
        if name == "flex":  # its block mask is built beforehand; ours is built inside the call
            flex, visible, columns = compiled_flex(self.case.seq)
            for stored, column in zip(columns, self.columns, strict=True):
                stored.copy_(column)
            blocks = create_block_mask(visible, None, None, self.case.seq, self.case.seq, "cuda")
            return partial(flex, block_mask=blocks)
        if name == "by-hand":
            return partial(self.by_hand, hidden=patterns.is_hidden(self.columns, self.rows))
        if name == "pytorch":
            return partial(scaled_dot_product_attention, is_causal=self.causal)
        if name in SDPA_BACKENDS:
            bias = None if self.bias is None else self.bias.to(self.inputs[0].dtype)
            return partial(self.sdpa, backend=SDPA_BACKENDS[name], bias=bias)
        if self.case.section == "overhead":
            return flash_ref.scaled_dot_product_attention
        return partial(self.ours, name=name)

    def ours(self, *qkv: Tensor, name: str) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in qkv)
        bias = None if name == "flash-no-bias" else self.bias
        backend = "cuda" if name == "flash-cuda" else "auto"
        return flash_ref.attention(
            q, k, v, causal=self.causal, ranges=self.ranges, bias=bias, backend=backend
        ).transpose(1, 2)

    def sdpa(self, *qkv: Tensor, backend: SDPBackend, bias: Tensor | None) -> Tensor:
        q, k, v = qkv
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(
                q, k, v, bias, is_causal=self.causal, enable_gqa=q.shape[1] != k.shape[1]
            )

    def by_hand(self, q: Tensor, k: Tensor, v: Tensor, hidden: Tensor) -> Tensor:
        scores: Tensor = q @ k.mT * self.scale
        return (scores.masked_fill(hidden, -torch.inf) if self.causal else scores).softmax(-1) @ v

    def passes(self, name: str) -> Passes:
        function, (*qkv, d_o) = self.function(name), self.inputs

        def both() -> list[Tensor]:
            leaves = [x.detach().requires_grad_() for x in qkv]
            o = function(*leaves)
            return [o, *torch.autograd.grad(o, leaves, d_o)]

        return Passes(lambda: function(*(x.detach().requires_grad_() for x in qkv)), both, True)

    def check(self, name: str) -> None:
        """Checks every row and key of the last kv head, in the last batches."""
        batches = min(self.case.batch, max(1, GRID_TOKENS // 2 // self.case.seq))

        def sample(x: Tensor) -> Tensor:
            return x.detach()[-batches:, -(x.shape[1] // self.case.kv_heads) :]

        def bias(rows: Tensor) -> Tensor:
            mask = judge.hiding(patterns.is_hidden(self.columns, rows))
            return mask if self.bias is None or name == "flash-no-bias" else mask + self.bias[0]

        results = [sample(x) for x in self.passes(name).backward()]
        judge.check_attention(results, [sample(x) for x in self.inputs], self.scale, bias)


def unfused_softmax(x: Tensor, hidden: Tensor) -> Tensor:
    return (x * SOFTMAX_SCALE).masked_fill(hidden, SOFTMAX_FILL).softmax(-1)


class Softmax:
    """Both peers' backward is PyTorch's one softmax kernel, with no scale or mask to apply."""

    def __init__(self, case: Case, device: str) -> None:
        shape, dtype = (case.batch, case.heads, case.seq, case.dim), getattr(torch, case.dtype)
        self.x, self.dy = (torch.randn(shape, device=device, dtype=dtype) for _ in range(2))
        self.hidden = torch.rand(case.batch, 1, case.seq, case.dim, device=device) < 0.5

    def work(self) -> list[float]:
        """The bytes that each pass must move."""
        return [2 * self.x.nbytes + self.hidden.nbytes, 3 * self.x.nbytes]

    def passes(self, name: str) -> Passes:
        if name == "flash":
            forward = partial(flash_ref.masked_softmax, self.x, self.hidden, SOFTMAX_SCALE)
            kernel = torch.ops.flash_ref.softmax_backward
            return Passes(forward, partial(kernel, forward(), self.dy, SOFTMAX_SCALE, False))
        peer = torch.compile(unfused_softmax, dynamic=False, disable=name == "eager")
        y = peer(self.x, self.hidden)
        backward = partial(torch._softmax_backward_data, self.dy, y, -1, y.dtype)
        return Passes(partial(peer, self.x, self.hidden), backward)

    def check(self, name: str) -> None:
        """Checks the last head of the last batch."""

        def expected(dtype: torch.dtype) -> list[Tensor]:
            x = self.x[-1, -1].to(dtype).requires_grad_()
            y = unfused_softmax(x, self.hidden[-1, -1])
            return [y, *torch.autograd.grad(y, x, self.dy[-1, -1].to(dtype))]

        passes = self.passes(name)
        ours = passes.forward()[-1, -1], passes.backward()[-1, -1]
        plain, exact = expected(self.x.dtype), expected(torch.float64)
        for output, *tensors in zip(("y", "dx"), ours, plain, exact, strict=True):
            judge.check(output, *tensors)
