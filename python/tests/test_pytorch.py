"""The package inside PyTorch's machinery: autocast, compilation, streams and CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conftest import needs_gpu, with_gradients
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from flash_ref import attention, masked_softmax, scaled_dot_product_attention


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
    torch.library.opcheck(ops.attention_backward, (q, k, v, o, lse, o, *settings))
    torch.library.opcheck(ops.softmax_backward, (q, o, 2.0, False))


@pytest.mark.parametrize(("backend", "dynamic"), [("inductor", False), ("aot_eager", True)])
def test_compiles_as_one_graph(randn, backend, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(all_three, fullgraph=True, backend=backend, dynamic=dynamic)
    for seq in (20, 33) if dynamic else (20,):
        inputs = randn(2, seq, 3, 16), randn(2, 3, seq - 2, 16)
        assert_close(with_gradients(compiled, *inputs), with_gradients(all_three, *inputs))


def test_tracing_sees_the_operators(randn):
    traced, x = make_fx(all_three)(randn(2, 20, 3, 16)), randn(2, 20, 3, 16)
    assert_close(traced(x), all_three(x))
    assert all_three(x.to("meta")).shape == (2, 3, 18, 16)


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


def test_a_new_thread_can_call(randn):
    x = randn(1, 200, 2, 64, dtype=torch.bfloat16)
    attention(x, x, x)  # leaves memory cached, so that ours is the thread's first use of CUDA
    with ThreadPoolExecutor() as pool:
        assert_close(pool.submit(attention, x, x, x).result(), attention(x, x, x))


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
