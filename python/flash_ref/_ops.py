"""The four passes as PyTorch operators, with their derivatives. Arguments arrive checked."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ._library import address, c_api, mask_view, run, view

# The arguments that both attention passes take after their own, and that have no gradient.
MASKS = "Tensor? ranges, Tensor? bias, Tensor? hidden, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k"
OPTIONS = "float scale, bool causal, bool heads_first, bool deterministic, str backend"


def operator(
    kernel: Callable[..., Any],
    schema: str,
    allocate: Callable[..., Any],
    save: Callable[..., None] = lambda ctx, inputs, output: None,
    derivative: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Registers a kernel as torch.ops.flash_ref.<its name>, which torch.compile can trace.

    The dispatcher costs more than a small attention does, so eager calls go around it.
    """

    def refuse(*_: Any) -> None:
        raise NotImplementedError("flash_ref has no second derivatives")

    name = f"flash_ref::{kernel.__name__.lstrip('_')}"
    op = torch.library.custom_op(name, kernel, mutates_args=(), schema=schema)
    op.register_fake(allocate)
    op.register_autograd(derivative or refuse, setup_context=save)

    class Direct(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Any:
            output = kernel(*inputs)
            save(ctx, inputs, output)
            return output

        backward = staticmethod(derivative or refuse)

    # Function.apply's own Python layer is there only for torch.func, so skip that too.
    direct = super(torch.autograd.Function, Direct).apply

    def call(*inputs: Any) -> Any:
        if torch._C._are_functorch_transforms_active():  # jvp would silently give zeros
            raise NotImplementedError("flash_ref does not support torch.func's transforms")
        if torch.compiler.is_compiling() or is_in_torch_dispatch_mode() or inputs[0].is_meta:
            return op(*inputs)
        return direct(*inputs) if derivative or torch.is_grad_enabled() else kernel(*inputs)

    return call


def _empty_like(x: Tensor) -> Tensor:
    return torch.empty_like(x) if x.stride(-1) == 1 else x.new_empty(x.shape)


def _dense_rows(x: Tensor) -> Tensor:
    """The fastest kernels take neither gaps in a row nor a broadcast, such as out.sum()'s dO."""
    strides = x.stride()
    return x if strides[-1] == 1 and 0 not in strides else x.contiguous()


def _run_attention(tensors: list[Tensor], lse: Tensor, settings: tuple[Any, ...]) -> None:
    """`tensors` are q, k, v and o, and for the backward also dO, dq, dk and dv."""
    ranges, bias, hidden, cu_q, cu_k, scale, causal, heads_first, deterministic, backend = settings
    q, k, v = tensors[:3]
    batch, heads, seq = lse.shape
    _, kv_heads, seq_k, dim = k.shape
    if not heads_first:
        kv_heads, seq_k = seq_k, kv_heads
    range_columns = 0 if ranges is None else ranges.shape[3]
    sequences = 0 if cu_q is None else cu_q.shape[0] - 1
    if cu_q is not None and cu_q.is_cpu:  # on a GPU, looking at the values would stall the stream
        for starts, tokens in (cu_q.tolist(), seq), (cu_k.tolist(), seq_k):
            if starts[0] != 0 or starts != sorted(starts) or starts[-1] > tokens:
                raise ValueError(f"cu_seqlens must rise from 0 to at most the {tokens} tokens")
    fields = [len(tensors) > 4, causal, batch, heads, seq, seq_k]
    fields += kv_heads, dim, v.shape[3], range_columns, sequences
    fields += deterministic, lse.data_ptr(), address(cu_q), address(cu_k)
    fields += *mask_view(ranges), *mask_view(bias), *mask_view(hidden)
    for tensor in tensors:
        fields += view(tensor, heads_first)
    run(c_api.flash_attention, q, scale, backend, fields)


def _allocate_o_lse(q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    batch, heads, seq, _ = q.shape
    *_, heads_first, _deterministic, _backend = settings
    if not heads_first:
        heads, seq = seq, heads
    return _empty_like(q), q.new_empty(batch, heads, seq, dtype=torch.float32)


def _attention_forward(q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    o, lse = _allocate_o_lse(q, k, v, *settings)
    if q.numel() == 0 or k.numel() == 0:
        return o.zero_(), lse.fill_(-torch.inf)
    _run_attention([_dense_rows(q), _dense_rows(k), _dense_rows(v), o], lse, settings)
    return o, lse


def _allocate_gradients(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return _empty_like(q), _empty_like(k), _empty_like(v)


def _attention_backward(
    q: Tensor, k: Tensor, v: Tensor, o: Tensor, lse: Tensor, d_o: Tensor, *settings: Any
) -> tuple[Tensor, ...]:
    gradients = _allocate_gradients(q, k, v)
    if q.numel() == 0 or k.numel() == 0:
        return tuple(gradient.zero_() for gradient in gradients)
    inputs = [_dense_rows(x) for x in (q, k, v, o, d_o)]
    _run_attention([*inputs, *gradients], lse.contiguous(), settings)
    return gradients


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors, ctx.options = inputs[:8], inputs[8:]
    ctx.save_for_backward(*output, *tensors)
    ctx.set_materialize_grads(False)


def _attention_derivative(ctx: Any, d_o: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
    o, lse, q, k, v, *masks = ctx.saved_tensors
    settings = *masks, *ctx.options
    d_o = torch.zeros_like(o) if d_o is None else d_o
    dq, dk, dv = attention_backward(q, k, v, o, lse, d_o, *settings)
    if d_lse is not None:
        # ∂LSE/∂S = P, so with w = scale · dLSE, dQ gains w ∘ (P K) and dK gains Pᵀ (w ∘ Q).
        # The kernels give both: P K is O when V = K, and Pᵀ X is dV when dO = X.
        scale, _, heads_first, *_ = ctx.options
        w = scale * (d_lse if heads_first else d_lse.transpose(1, 2)).unsqueeze(-1)
        dq = dq + (w * attention_forward(q, k, k, *settings)[0]).to(q.dtype)
        dk = dk + attention_backward(q, k, v, o, lse, (w * q).to(q.dtype), *settings)[2]
    return dq, dk, dv, *[None] * len(settings)


def _allocate_rows(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _softmax_forward(x: Tensor, hidden: Tensor | None, scale: float, causal: bool) -> Tensor:
    y = _allocate_rows(x)
    if x.numel() > 0:
        fields = False, causal, *x.shape, *view(y), *view(x), *mask_view(hidden)
        run(c_api.flash_softmax, x, scale, "auto", fields)
    return y


def _softmax_backward(y: Tensor, dy: Tensor, scale: float, causal: bool) -> Tensor:
    dx = _allocate_rows(y)
    if y.numel() > 0:
        fields = True, causal, *y.shape, *view(y), *view(dy), *mask_view(None), *view(dx)
        run(c_api.flash_softmax, y, scale, "auto", fields)
    return dx


def _save_softmax(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.options = inputs[2:]
    ctx.save_for_backward(output)


def _softmax_derivative(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    return softmax_backward(*ctx.saved_tensors, dy, *ctx.options), None, None, None


attention_forward = operator(
    _attention_forward,
    f"(Tensor q, Tensor k, Tensor v, {MASKS}, {OPTIONS}) -> (Tensor, Tensor)",
    _allocate_o_lse,
    _save_attention,
    _attention_derivative,
)
attention_backward = operator(
    _attention_backward,
    f"(Tensor q, Tensor k, Tensor v, Tensor o, Tensor lse, Tensor d_o, {MASKS}, {OPTIONS})"
    " -> (Tensor, Tensor, Tensor)",
    _allocate_gradients,
)
softmax_forward = operator(
    _softmax_forward,
    "(Tensor x, Tensor? hidden, float scale, bool causal) -> Tensor",
    _allocate_rows,
    _save_softmax,
    _softmax_derivative,
)
softmax_backward = operator(
    _softmax_backward, "(Tensor y, Tensor dy, float scale, bool causal) -> Tensor", _allocate_rows
)
