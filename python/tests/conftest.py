"""Every test runs on CPU tensors, and on CUDA ones where there is a GPU."""

import pytest
import torch

from flash_ref._check import check_attention

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture
def randn(device):
    torch.manual_seed(0)
    return lambda *shape, dtype=torch.float32: torch.randn(shape, device=device).to(dtype)


def with_gradients(function, *inputs):
    """The function's output and each input's gradient. The last input is the output's gradient."""
    *leaves, d_out = inputs
    leaves = [x.detach().requires_grad_() for x in leaves]
    out = function(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, d_out)]


def assert_passes(results, inputs, **problem):
    """O, dQ, dK and dV, from Q, K, V and dO with their heads first, pass flash's own check."""
    named = dict(zip(["O", "dQ", "dK", "dV"], results, strict=True))
    failure = check_attention(named, *inputs, **problem)["failure"]
    assert not failure, failure
