"""For one case: its random tensors, the work that it takes, and the check of a result."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import flash_ref
from flash_ref._check import check_attention, check_softmax

from .cases import DENSE_BIAS, LEFT_PADDED, PADDED, Case

PADDING_BIAS = -65504.0  # finite, so it hides nothing by itself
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


def is_visible(columns: Sequence[Tensor], i: Tensor, j: Tensor) -> Tensor:
    c0, c1, c2, c3 = columns
    return ~((c0[j] <= i) & (i < c1[j]) | (c2[j] <= i) & (i < c3[j]))


class Attention:
    """Tensors are [batch, heads, seq, dim] views of [batch, seq, heads, dim] memory."""

    def __init__(self, case: Case, device: str) -> None:
        self.case, self.device, self.dtype = case, device, getattr(torch, case.dtype)
        batch, seq = case.batch, case.seq
        self.starts = None
        self.lengths = [seq] * batch
        if case.section == "packed":
            generator = torch.Generator().manual_seed(0)
            self.lengths = torch.randint(1, seq, [batch], generator=generator).tolist()
            starts = [0, *accumulate(self.lengths)]
            self.starts = torch.tensor(starts, dtype=torch.int32, device=device)
            batch, seq = 1, starts[-1]
        q, k = (batch, seq, case.heads), (batch, case.seq_k or seq, case.kv_heads)
        *self.inputs, d_o = (self.normal(*axes, case.dim).transpose(1, 2) for axes in (q, k, k, q))
        self.d_out = d_o if case.has_backward else None

        self.positions = torch.arange(case.seq_k or seq, dtype=torch.int32, device=device)
        self.ranges, self.causal = None, False
        if case.mask in flash_ref.PATTERNS:
            self.ranges, self.causal = flash_ref.pattern(case.mask, case.seq, device=device)
        self.visible = self.causal_with_padding() if case.mask == PADDED else None
        self.bias = self.make_bias()
        self.shape_scores(*self.inputs[:2])

        # The arguments that flash and FlashAttention have in common.
        self.options: dict[str, Any] = {"causal": self.causal}
        self.options["deterministic"] = case.section == "deterministic"
        if self.starts is not None:
            self.options |= {"cu_seqlens_q": self.starts, "cu_seqlens_k": self.starts}

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def shape_scores(self, q: Tensor, k: Tensor) -> None:
        """As in trained models: scores that spread widely, favour recent keys, or favour key 0."""
        added = {"recent": self.positions * 10 / 128, "sink": 14 * (self.positions == 0)}
        if self.case.scores == "wide":
            q *= 4
        elif self.case.scores:
            q[..., 0] = self.case.dim**0.5
            k[..., 0] = added[self.case.scores]

    def causal_with_padding(self) -> Tensor:
        """bool [batch, 1, seq, seq], with lengths evenly spaced from seq / 2 to seq."""
        case, key = self.case, self.positions
        lengths = torch.linspace(case.seq // 2, case.seq, case.batch, device=self.device)
        place = key.flip(0) if case.mask == LEFT_PADDED else key
        return (key <= key[:, None]) & (place < lengths.view(-1, 1, 1, 1))

    def make_bias(self) -> Tensor | None:
        case, key = self.case, self.positions
        if case.mask == DENSE_BIAS:
            return self.normal(1, case.heads, case.seq, case.seq)
        if case.mask == LEFT_PADDED:  # the bias is finite, so the rows of padding have a huge LSE
            return (~self.causal_with_padding()).to(self.dtype) * torch.finfo(self.dtype).min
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
        if case.mask in (PADDED, LEFT_PADDED):
            pairs = int(self.causal_with_padding().sum())
        elif self.ranges is not None:
            pairs = case.batch * int(self.visible_to(self.positions).sum())
        else:
            pairs = sum(
                n * (n + 1) // 2 if self.causal else n * (case.seq_k or n) for n in self.lengths
            )
        return [n * case.dim * case.heads * pairs for n in (4, 10)]

    def check(self, function: Function, with_bias: bool = True) -> str:
        """Why the function's output is wrong, or "" if it is right.

        The whole problem runs, but dO is zero outside a sample of the rows. Every result in those
        rows, and every key's gradients, then follow from the sample alone, which is quick to judge.
        """
        q, k, v = self.inputs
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

        d_o, bias = self.d_out, self.bias if with_bias else None
        if d_o is not None:
            d_o = torch.zeros_like(d_o).index_copy_(2, rows, d_o[:, :, rows])
        forward, *backward = passes_of(function, self.inputs, d_o)
        results = {"O": some_rows(forward())}
        if backward:
            dq, dk, dv = backward[0]()
            results |= {"dQ": some_rows(dq), "dK": some_heads(dk), "dV": some_heads(dv)}
        verdict = check_attention(
            results,
            some_rows(q),
            some_heads(k),
            some_heads(v),
            None if d_o is None else some_rows(d_o),
            bias=None if bias is None else some_rows(bias),
            hidden=~some_heads(self.visible_to(rows)),
            effort=CHECK_EFFORT,
        )
        return str(verdict["failure"])


class Softmax:
    SCALE = 2.0

    def __init__(self, case: Case, device: str) -> None:
        shape, dtype = (case.batch, case.heads, case.seq, case.dim), getattr(torch, case.dtype)
        *self.inputs, self.d_out = (torch.randn(shape, device=device, dtype=dtype) for _ in "xy")
        self.hidden = torch.rand(case.batch, 1, case.seq, case.dim, device=device) < 0.5

    def work(self) -> list[float]:
        """The bytes that each pass must move."""
        return [2 * self.d_out.nbytes + self.hidden.nbytes, 3 * self.d_out.nbytes]

    def check(self, function: Function, **_: bool) -> str:
        """Checks the last head of the last batch."""
        forward, backward = passes_of(function, self.inputs, self.d_out)
        tensors = forward(), *backward(), *self.inputs, self.d_out, self.hidden
        y, dx, x, dy, hidden = (tensor[-1:, -1:] for tensor in tensors)
        options: dict[str, Any] = {"scale": self.SCALE, "hidden": hidden, "effort": CHECK_EFFORT}
        return str(check_softmax({"y": y, "dx": dx}, x, dy, **options)["failure"])


def problem_of(case: Case) -> Attention | Softmax:
    torch.manual_seed(0)  # so that the tensors timed are the tensors checked
    device = "cuda" if torch.cuda.is_available() and not case.on_cpu else "cpu"
    return (Softmax if case.section == "softmax" else Attention)(case, device)
