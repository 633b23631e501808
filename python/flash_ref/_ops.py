"""The four passes as PyTorch operators, with their derivatives. Arguments arrive checked.

PyTorch's dispatcher costs more than a small attention does, and so do Python's checks. So a call on
plain tensors in eager mode goes straight to the library, by a plan that is kept under the call's
signature for the next call like it. Everything else goes through torch.ops.flash_ref.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ._library import Masks, Options, Plan, allocate_outputs, run_softmax

# What both attention operators take after their tensors. None of it has a gradient.
MASKS = "Tensor? ranges, Tensor? bias, Tensor? mask, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k"
OPTIONS = "float scale, bool causal, bool drop_in, bool deterministic, str backend"
NO_MASKS = (None,) * 5

PLAIN_TYPES = Tensor, torch.nn.Parameter
MAX_PLANS = 1024  # decoding has a new shape at every token
plans: dict[Hashable, Plan | None] = {}


def is_traced() -> bool:
    return torch.compiler.is_compiling() or is_in_torch_dispatch_mode() or torch._C._is_tracing()


def _are_plain(tensors: Sequence[Tensor | None]) -> bool:
    """Whether no tracer is watching, and each tensor's address and strides tell its values."""
    # Either of these would silently give a derivative of zero.
    if torch._C._are_functorch_transforms_active() or (
        forward_ad._current_level >= 0
        and any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors)
    ):
        raise NotImplementedError(
            "flash_ref supports neither torch.func's transforms nor forward-mode derivatives:"
            " use torch.autograd.grad, or PyTorch's own attention"
        )
    if is_traced():
        return False
    try:
        for x in tensors:
            if x is not None and (
                type(x) not in PLAIN_TYPES
                or not x.data_ptr()
                or x.is_neg()
                or x._is_zerotensor()
                or x.is_nested
            ):
                return False
    except RuntimeError:  # it has no storage: it is sparse, or a batch of gradients
        return False
    return not (tensors[0] is not None and tensors[0].is_meta)


def signature(settings: Hashable, *tensors: Tensor | None) -> Hashable | None:
    """Everything about a call that a check or a plan reads, or None if it needs the dispatcher."""
    if not _are_plain(tensors):
        return None
    parts = [settings, torch.is_grad_enabled(), torch._C._get_deterministic_algorithms()]
    if torch._C._is_any_autocast_enabled():
        for kind in "cuda", "cpu":
            parts.append(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind))
    for x in tensors:
        parts += (None,) if x is None else (x.shape, x.stride(), x.dtype, x.device, x.requires_grad)
    return tuple(parts)


def _remember(call: Hashable, plan: Plan | None) -> Plan | None:
    if len(plans) >= MAX_PLANS:
        plans.clear()
    plans[call] = plan
    return plan


def _plan(inputs: Sequence[Tensor], masks: Masks, options: Options) -> Plan | None:
    """The plan for a pass, or None if it needs the dispatcher."""
    call = signature((len(inputs), options), *inputs, *masks)
    if call is None:
        return None
    return plans.get(call) or _remember(call, Plan(inputs, masks, options))


def _register(
    name: str,
    schema: str,
    kernel: Callable[..., Any],
    allocate: Callable[..., Any],
    save: Callable[..., None] | None = None,
    derivative: Callable[..., Any] | None = None,
) -> Any:
    def refuse(*_: Any) -> None:
        raise NotImplementedError("flash_ref has no second derivatives: use PyTorch's attention")

    op = torch.library.custom_op(f"flash_ref::{name}", kernel, mutates_args=(), schema=schema)
    op.register_fake(allocate)
    op.register_autograd(derivative or refuse, setup_context=save)
    return op


def _apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Function.apply without its Python layer, which is there only for torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc,no-any-return]


# ---- Attention through the dispatcher, where masks and options are one flat list


def _unflatten(settings: tuple[Any, ...]) -> tuple[Masks, Options]:
    return settings[:5] + settings[10:], Options(*settings[5:10])


def _kernel(count: int) -> Callable[..., tuple[Tensor, ...]]:
    """An operator's body, for a pass with `count` inputs."""

    def kernel(*arguments: Any) -> tuple[Tensor, ...]:
        inputs, (masks, options) = arguments[:count], _unflatten(arguments[count:])
        plan = _plan(inputs, masks, options) or Plan(inputs, masks, options)
        return tuple(plan.run(inputs, masks))

    return kernel


def _allocate(count: int) -> Callable[..., tuple[Tensor, ...]]:
    """Likewise, its outputs alone."""
    return lambda *given: allocate_outputs(given[:count], _unflatten(given[count:])[1])


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    masks, ctx.options = _unflatten(inputs[3:])
    ctx.save_for_backward(*inputs[:3], *output, *masks)
    ctx.set_materialize_grads(False)


def _gradients(
    saved: tuple[Any, ...], d_o: Tensor | None, d_lse: Tensor | None, options: Options
) -> Sequence[Tensor]:
    inputs = *saved[:5], torch.zeros_like(saved[3]) if d_o is None else d_o
    return backward(inputs, saved[5:], options, d_lse)


def _attention_derivative(ctx: Any, d_o: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
    gradients = _gradients(ctx.saved_tensors, d_o, d_lse, ctx.options)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - 3)


_forward_op = _register(
    "attention_forward",
    f"(Tensor q, Tensor k, Tensor v, {MASKS}, {OPTIONS}) -> (Tensor, Tensor)",
    _kernel(3),
    _allocate(3),
    _save_attention,
    _attention_derivative,
)
_backward_op = _register(
    "attention_backward",
    f"(Tensor q, Tensor k, Tensor v, Tensor o, Tensor lse, Tensor d_o, {MASKS}, {OPTIONS},"
    " Tensor? d_lse) -> (Tensor, Tensor, Tensor)",
    _kernel(6),
    _allocate(6),
)


# ---- Attention by either route


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, rest: tuple[Plan, Masks, bool]) -> Any:
        plan, masks, return_lse = rest
        o, lse = plan.run((q, k, v), masks)
        ctx.save_for_backward(q, k, v, o, lse, *masks)
        ctx.plan = plan
        if not return_lse:  # each output costs autograd a few microseconds
            return o
        ctx.set_materialize_grads(False)
        return o, lse

    @staticmethod
    def backward(ctx: Any, d_o: Any, d_lse: Tensor | None = None) -> tuple[Any, ...]:
        saved, forward = ctx.saved_tensors, ctx.plan
        is_usual = d_o is not None and d_lse is None and not forward.has_masks
        if is_usual and _are_plain((d_o,)) and not torch.is_grad_enabled():
            # Autograd's thread has cold caches, where a whole signature costs as much as the call.
            # The forward's plan settles all but dO's strides, and what hooks did to saved tensors.
            inputs = *saved, d_o
            call = (
                forward,
                *map(type, saved),
                *map(Tensor.numel, saved),
                *map(Tensor.stride, inputs),
            )
            if plan := plans.get(call) or _remember(call, _plan(inputs, (), forward.options)):
                return *plan.run(inputs, ()), None
        return *_gradients(saved, d_o, d_lse, forward.options), None


_apply_attention = _apply(_Attention)


def run_forward(plan: Plan, inputs: Sequence[Tensor], masks: Masks, return_lse: bool) -> Any:
    """O, or O and LSE."""
    q, k, v = inputs
    if (q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled():
        return _apply_attention(q, k, v, (plan, masks, return_lse))
    o, lse = plan.run(inputs, masks)
    return (o, lse) if return_lse else o


def forward(
    inputs: Sequence[Tensor],
    masks: Masks,
    options: Options,
    return_lse: bool = False,
    call: Hashable | None = None,
) -> Any:
    """O, or O and LSE, from Q, K and V. The plan is also kept under `call`, if that is given."""
    plan = _plan(inputs, masks, options)
    if plan is None:
        output = _forward_op(*inputs, *(masks or NO_MASKS), *options)
        return output if return_lse else output[0]
    if call is not None:
        _remember(call, plan)
    return run_forward(plan, inputs, masks, return_lse)


def backward(
    inputs: Sequence[Tensor], masks: Masks, options: Options, d_lse: Tensor | None
) -> Sequence[Tensor]:
    """dQ, dK and dV from q, k, v, o, LSE and dO."""
    optional = masks if d_lse is None else (*(masks or NO_MASKS), d_lse)
    plan = _plan(inputs, optional, options)
    tracked = (x is not None and x.requires_grad for x in (*inputs, d_lse))
    if plan is None or (torch.is_grad_enabled() and any(tracked)):  # it refuses a second derivative
        return tuple(_backward_op(*inputs, *(masks or NO_MASKS), *options, d_lse))
    return plan.run(inputs, optional)


# ---- Softmax


def _allocate_rows(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _softmax_forward(x: Tensor, hidden: Tensor | None, scale: float, causal: bool) -> Tensor:
    y = _allocate_rows(x)
    return run_softmax(y, {"Q": x, "O": y, "mask": hidden}, Options(scale, causal))


def _softmax_backward(y: Tensor, dy: Tensor, scale: float, causal: bool) -> Tensor:
    dx = _allocate_rows(y)
    return run_softmax(dx, {"O": y, "dO": dy, "dQ": dx}, Options(scale, causal))


def _save_softmax(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.options = inputs[2:]
    ctx.save_for_backward(output)


def _softmax_derivative(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (y,) = ctx.saved_tensors
    direct = _are_plain((y, dy)) and not torch.is_grad_enabled()
    dx = (_softmax_backward if direct else _softmax_backward_op)(y, dy, *ctx.options)
    return dx, None, None, None


_softmax_forward_op = _register(
    "softmax_forward",
    "(Tensor x, Tensor? hidden, float scale, bool causal) -> Tensor",
    _softmax_forward,
    _allocate_rows,
    _save_softmax,
    _softmax_derivative,
)
_softmax_backward_op = _register(
    "softmax_backward",
    "(Tensor y, Tensor dy, float scale, bool causal) -> Tensor",
    _softmax_backward,
    _allocate_rows,
)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        y = _softmax_forward(*inputs)
        _save_softmax(ctx, inputs, y)
        return y

    backward = staticmethod(_softmax_derivative)


_apply_softmax = _apply(_Softmax)


def softmax_forward(x: Tensor, hidden: Tensor | None, scale: float, causal: bool) -> Tensor:
    run = _apply_softmax if _are_plain((x, hidden)) else _softmax_forward_op
    y: Tensor = run(x, hidden, scale, causal)
    return y
