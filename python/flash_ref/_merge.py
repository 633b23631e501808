"""Attention over a union of keys, from attention over each part."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _arguments


def merge(
    outputs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor
) -> tuple[Tensor, Tensor]:
    """O and LSE over all keys, from `attention(..., return_lse=True)` over disjoint parts of them.

    LSE = log Σ exp(LSEᵢ) and O = Σ exp(LSEᵢ - LSE) Oᵢ, summed in at least fp32. A row that no part
    saw gets O = 0, LSE = -inf and no gradient.
    """
    if len(outputs) != len(lses) or len(outputs) == 0:
        raise ValueError(f"{len(outputs)} outputs and {len(lses)} LSEs: give one of each per part")
    shapes = outputs[0].shape, _arguments.lse_shape(outputs[0])
    for o, lse in zip(outputs, lses, strict=True):
        if (o.shape, lse.shape) != shapes:
            raise ValueError(
                f"a part's O and LSE are {[*o.shape]} and {[*lse.shape]}, not {[*shapes[0]]} and"
                f" {[*shapes[1]]}: give them as `attention` returns them"
            )
    o, lse = torch.stack(list(outputs)), torch.stack(list(lses))
    lse = lse.to(torch.promote_types(lse.dtype, torch.float32))
    blind = lse.isneginf()
    unseen = blind.all(0)
    lse = lse.masked_fill(unseen, 0)  # softmax would give NaN, in the gradient too
    # logsumexp's derivative is exp(LSEᵢ - LSE), which does not sum to 1 where LSE is huge.
    top = lse.detach().amax(0)
    shifted = lse - top
    weights = shifted.softmax(0).mT.unsqueeze(-1)
    total = (weights * o.masked_fill(blind.mT.unsqueeze(-1), 0)).sum(0)
    return total.to(o.dtype), (top + shifted.logsumexp(0)).masked_fill(unseen, -torch.inf)
