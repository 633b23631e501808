"""The package inside PyTorch's machinery: autocast, compilation, streams and CUDA graphs."""

import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from conftest import needs_gpu, with_gradients
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from flash_ref import (
    attention,
    attention_backward,
    masked_softmax,
    merge,
    pattern,
    scaled_dot_product_attention,
)


def all_three(x):
    """x is [batch, seq, heads, dim]."""
    padding = torch.arange(x.shape[1], device=x.device) < x.shape[1] - 3
    y, lse = attention(x, x, x, causal=True, bias=padding.log(), return_lse=True)
    y = (y + lse.mT[..., None].to(y.dtype)).transpose(1, 2)
    y = scaled_dot_product_attention(y[:, :, 2:], y, y, padding, is_causal=True)
    return masked_softmax(y, ~padding[2:, None], 2.0)


def test_opcheck(device, randn):
    ops = torch.ops.flash_ref
    q, k, v = (randn(2, 9, heads, 64, dtype=torch.half).requires_grad_() for heads in (4, 2, 2))
    settings = None, randn(2, 1, 1, 9), None, None, None, 0.125, True, False, True, "auto"
    torch.library.opcheck(ops.attention_forward, (q, k, v, *settings))
    torch.library.opcheck(ops.softmax_forward, (q, randn(2, 1, 1, 64) > 0, 2.0, False))
    q, k, v = q.detach(), k.detach(), v.detach()
    o, lse = ops.attention_forward(q, k, v, *settings)
    torch.library.opcheck(ops.attention_backward, (q, k, v, o, lse, o, *settings, None))
    torch.library.opcheck(ops.attention_backward, (q, k, v, o, lse, o, *settings, lse))
    torch.library.opcheck(ops.softmax_backward, (q, o, 2.0, False))


@pytest.mark.parametrize(("backend", "dynamic"), [("inductor", False), ("aot_eager", True)])
def test_compiles_as_one_graph(randn, backend, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(all_three, fullgraph=True, backend=backend, dynamic=dynamic)
    for seq in (20, 33) if dynamic else (20,):
        inputs = randn(2, seq, 3, 16), randn(2, 3, seq - 2, 16)
        assert_close(with_gradients(compiled, *inputs), with_gradients(all_three, *inputs))


def windowed(x):
    ranges, causal = pattern("sliding-window", x.shape[1], window=4, device=x.device)
    return attention(x, x, x, ranges=ranges, causal=causal)


def halves_and_their_backward(x):
    o, lse = merge(*zip(*[attention(x, k, k, return_lse=True) for k in (x, 2 * x)], strict=True))
    return attention_backward(x, x, x, o, lse, x)


# A function, its inputs at size n, and the axis of each that is dynamic.
EXPORTS = {
    "causal over 12 keys": (
        lambda q, k: scaled_dot_product_attention(q, k, k, is_causal=True),
        lambda randn, n: (randn(2, 2, n, 8), randn(2, 2, 12, 8)),
        (2, None),
    ),
    "12 rows over a masked cache": (
        lambda q, k, mask: scaled_dot_product_attention(q, k, k, mask, is_causal=True),
        lambda randn, n: (randn(2, 2, 12, 8), randn(2, 2, n, 8), randn(2, 1, 12, n) > 0),
        (None, 2, 3),
    ),
    "sequences": (
        lambda x, starts: attention(x, x, x, cu_seqlens_q=starts, cu_seqlens_k=starts),
        lambda randn, n: (x := randn(60, 2, 8), 3 * torch.arange(n, device=x.device)),
        (None, 0),
    ),
    "pattern": (windowed, lambda randn, n: (randn(2, n, 2, 8),), (1,)),
    "merge": (halves_and_their_backward, lambda randn, n: (randn(2, n, 2, 8),), (1,)),
    "batch": (all_three, lambda randn, n: (randn(n, 9, 3, 8),), (0,)),
}


@pytest.mark.parametrize("name", EXPORTS)
@pytest.mark.parametrize("strict", [False, True])
def test_exports_with_a_dynamic_size(randn, name, strict):
    function, inputs_at, axes = EXPORTS[name]

    class Model(torch.nn.Module):
        def forward(self, inputs):
            return function(*inputs)

    size = torch.export.Dim("size", min=2, max=100)
    shapes = tuple(None if axis is None else {axis: size} for axis in axes)
    program = torch.export.export(
        Model(), (inputs_at(randn, 7),), dynamic_shapes=[shapes], strict=strict
    )
    for n in 2, 12, 19:
        inputs = inputs_at(randn, n)
        assert_close(program.module()(inputs), function(*inputs))


def test_tracing_sees_the_operators(randn):
    traced, x = make_fx(all_three)(randn(2, 20, 3, 16)), randn(2, 20, 3, 16)
    assert_close(traced(x), all_three(x))
    assert all_three(x.to("meta")).shape == (2, 3, 18, 16)
    part = x.to("meta")[1:]  # its data_ptr() is its offset, and so not null
    assert attention(part, part, part).is_meta
    assert masked_softmax(part).is_meta


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half])
def test_autocast(device, randn, dtype):
    x, d_out = randn(1, 8, 8, 16), randn(1, 8, 8, 16, dtype=dtype)
    for function in (
        lambda x: attention(x, x, x),
        lambda x: scaled_dot_product_attention(x, x, x),
        masked_softmax,
    ):
        out, gradient = with_gradients(torch.autocast(device, dtype)(function), x, d_out)
        assert (out.dtype, gradient.dtype) == (dtype, torch.float32)
        assert_close(out, function(x.to(dtype)), atol=0, rtol=0)


def test_unsupported_derivatives_raise(randn):
    x = randn(1, 4, 2, 8).requires_grad_()
    for out in attention(x, x, x), masked_softmax(x):
        (gradient,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        with pytest.raises(NotImplementedError, match="second derivatives"):
            gradient.sum().backward()
    with pytest.raises(NotImplementedError, match="transforms"):
        torch.func.jvp(masked_softmax, (x,), (x,))
    x = x.detach()
    with forward_ad.dual_level():
        attention(x, x, x, bias=x[0, :, 0, 0])
        dual = forward_ad.make_dual(x, x)
        for q, bias in (dual, x[0, :, 0, 0]), (x, dual[0, :, 0, 0]):
            with pytest.raises(NotImplementedError, match="forward-mode"):
                attention(q, x, x, bias=bias)


@pytest.mark.filterwarnings("ignore")  # jit.trace warns of every size that Python looks at
def test_jit_trace_records_the_call(randn):
    traced, x = torch.jit.trace(all_three, randn(2, 20, 3, 16)), randn(2, 20, 3, 16)
    assert_close(traced(x), all_three(x))


@pytest.mark.parametrize("function", [all_three, lambda x: attention(x, x, x)])
def test_saved_tensors_may_come_back_in_another_layout(randn, function):
    x = randn(2, 20, 3, 16)
    inputs = x, torch.randn_like(function(x))
    expected = with_gradients(function, *inputs)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: x.transpose(0, -1).contiguous(), lambda x: x.transpose(0, -1)
    ):
        assert_close(with_gradients(function, *inputs), expected)


def test_a_mask_that_changes_before_the_backward_is_caught(randn):
    x, visible = randn(1, 2, 4, 8).requires_grad_(), randn(1, 1, 4, 4) > 0
    o = scaled_dot_product_attention(x, x, x, visible)
    visible.logical_not_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        o.sum().backward()


def test_a_repeated_call_skips_no_check_that_it_would_fail(device, randn):
    q, k, bias = randn(1, 4, 6, 8), randn(1, 2, 6, 8), randn(1, 1, 6, 6)
    grouped = partial(scaled_dot_product_attention, q, k, k, bias)
    for _ in range(2):
        grouped(enable_gqa=True)
        with pytest.raises(ValueError, match="enable_gqa"):
            grouped()
        with torch.autocast(device, torch.bfloat16):
            assert grouped(enable_gqa=True).dtype == torch.bfloat16
    bias.requires_grad_()
    with torch.no_grad():
        grouped(enable_gqa=True)
    with pytest.raises(NotImplementedError, match="no gradient"):
        grouped(enable_gqa=True)


def test_a_repeated_call_reads_its_own_values_and_settings(randn):
    for scale, causal, shift in itertools.product([None, 0.1], [False, True], [0, 0, 1]):
        # A misaligned start makes the GPU kernels ask for more workspace than the last call had.
        x = randn(2 * 40 * 16 + 1)[shift:][: 2 * 40 * 16].view(1, 40, 2, 16)
        bias = randn(1, 1, 1, 40)
        backend = "cuda" if x.is_cuda else "emulated"
        o = attention(x, x, x, scale=scale, causal=causal, bias=bias, backend=backend)
        x, hidden = x.transpose(1, 2), (x.new_ones(40, 40).triu(1) > 0) & causal
        scores = x @ x.mT * (scale or 0.25) + bias.masked_fill(hidden, -torch.inf)
        assert_close(o.transpose(1, 2), scores.softmax(-1) @ x, atol=3e-5, rtol=3e-5)


class Operators(TorchDispatchMode):
    """Notes each operator that runs."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append(operator)
        return operator(*args, **(kwargs or {}))


def test_a_packed_calls_gradients_are_not_copied(device, randn):
    q, k, v = (randn(9, 2, 8).requires_grad_() for _ in range(3))
    starts = torch.tensor([0, 4, 9], dtype=torch.int32, device=device)
    packed = partial(attention, q, k, v, cu_seqlens_q=starts, cu_seqlens_k=starts)
    for outputs in [packed()], packed(return_lse=True):
        gradients = [torch.ones_like(x) for x in outputs]
        with Operators() as operators:
            torch.autograd.grad(outputs, (q, k, v), gradients)
        work = [operator for operator in operators.seen if not operator.is_view]
        assert work == [torch.ops.flash_ref.attention_backward.default]


@pytest.mark.parametrize("kind", [torch.bool, torch.bfloat16])
def test_a_bool_mask_and_a_16_bit_bias_are_not_copied(randn, kind):
    x = randn(1, 2, 9, 8, dtype=torch.bfloat16)
    mask = randn(1, 2, 9, 9).relu().to(kind)
    with Operators() as operators:
        o = scaled_dot_product_attention(x, x, x, mask)
    assert operators.seen == [torch.ops.flash_ref.attention_forward.default]
    bias = mask.float().log() if kind == torch.bool else mask.float()
    assert_close(o, scaled_dot_product_attention(x, x, x, bias))


def test_a_new_thread_can_call(randn):
    x = randn(1, 200, 2, 64, dtype=torch.bfloat16)
    attention(x, x, x)  # leaves memory cached, so that ours is the thread's first use of CUDA
    with ThreadPoolExecutor() as pool:
        assert_close(pool.submit(attention, x, x, x).result(), attention(x, x, x))


THREADS = """
import os, threading, torch, flash_ref

def call(dim, backend):
    before = set(os.listdir("/proc/self/task"))
    x = inputs[dim]
    o, lse = flash_ref.attention(x, x, x, return_lse=True, backend=backend)
    flash_ref.attention_backward(x, x, x, o, lse, x, backend=backend)
    flash_ref.masked_softmax(x)
    print(len(set(os.listdir("/proc/self/task")) - before), abs(o[0, -1, -1, -1].item() - 1) < 1e-5)

inputs = {dim: torch.ones(1, 128, 4, dim) for dim in (16, 256)}
cases = (1, 0, 16, "cpu"), (2, 0, 16, "cpu"), (1, 512, 256, "cpu"), (1, 512, 16, "emulated")
for threads, stack, dim, backend in cases:
    torch.set_num_threads(threads)
    threading.stack_size(stack << 10)
    thread = threading.Thread(target=call, args=(dim, backend))
    thread.start()
    thread.join()
"""


def test_another_thread_obeys_set_num_threads_and_needs_little_stack():
    """Each line has how many threads the call started, and whether its result was right."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "4"}
    output = subprocess.check_output([sys.executable, "-c", THREADS], env=environment, text=True)
    assert output.splitlines() == ["0 True", "1 True", "0 True", "0 True"]


@needs_gpu
def test_cuda_graph_on_a_side_stream():
    def step(x):
        o = attention(x, x, x, causal=True, deterministic=True)
        return masked_softmax(o)

    x, d_out = torch.randn(2, 2, 300, 4, 64, device="cuda", dtype=torch.bfloat16)
    with_gradients(step, x, d_out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # work on any other stream would break the capture
        captured = with_gradients(step, x, d_out)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_close(captured, with_gradients(step, x, d_out), atol=0, rtol=0)
