"""Keeps apart the documents that are packed into a row of a Transformers batch.

Transformers' own masks never read cu_seq_lens, and read position_ids only if there is neither a
cache nor a padding mask. Here `starts` is bool [batch or 1, seq]: true at a document's first token.
Checks of values are asynchronous, so that they neither stall a GPU nor break a compiled graph.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from . import _arguments, _ops

NO_CACHE = "flash_ref keeps packed documents apart only in self-attention with no earlier or static"
NO_CACHE += " cache: pass use_cache=False"
HIDING_BIAS = -1e4  # the mildest that models hide a key with


def starts_by_lengths(
    cu_q: Tensor | None, cu_k: Tensor | None, query: Tensor, key: Tensor
) -> Tensor | None:
    """The lengths count every token of the flattened batch, and any left over are padding."""
    batch, _, seq, _ = query.shape
    if cu_q is None or (batch > 1 and cu_q.shape[0] <= batch + 1):  # each row is one document
        return None
    if key.shape[2] != seq or (cu_k is not None and cu_k.shape != cu_q.shape):
        raise NotImplementedError(NO_CACHE)
    cu_q = cu_q.to(query.device)
    valid = (cu_q[0] == 0) & (cu_q.diff() >= 0).all() & (cu_q[-1] <= batch * seq)
    valid &= True if cu_k is None else (cu_k.to(query.device) == cu_q).all()
    torch._assert_async(valid, "cu_seq_lens_q and _k must be equal, and rise from 0 to the tokens")
    starts = torch.zeros(batch * seq + 1, dtype=torch.bool, device=query.device)
    return starts.index_fill(0, cu_q.long(), True)[:-1].view(batch, seq)


@lru_cache(maxsize=1)
def _may_restart(position_ids: Tensor, _version: object) -> bool:
    """Waits for the GPU. Every layer is given the same tensor, so only the first one waits."""
    return bool((position_ids.diff() <= 0).any())


def starts_by_position(
    position_ids: Tensor | None, mask: Tensor | None, query: Tensor, key: Tensor
) -> Tensor | None:
    """A document starts wherever a real token has its row's lowest position."""
    seq = query.shape[2]
    if position_ids is None or position_ids.dim() != 2 or not 1 < position_ids.shape[1] == seq:
        return None
    if not is_tracing(position_ids):
        version = object() if position_ids.is_inference() else position_ids._version
        if not _may_restart(position_ids, version):
            return None
    positions = position_ids.to(query.device)
    if mask is None:
        return positions == positions.amin(1, keepdim=True) if key.shape[2] == seq else None
    visible = _arguments.with_axes(mask, 4)[:, 0].expand(-1, seq, -1)
    visible = visible if visible.dtype == torch.bool else visible > HIDING_BIAS
    if key.shape[2] != seq:  # a first token must see only itself
        firsts = (positions[:, :-1] == 0) & (positions[:, 1:] == 1)
        torch._assert_async(~(firsts & (visible[:, :-1].sum(2) > 1)).any(), NO_CACHE)
        return None
    real = visible.diagonal(0, 1, 2)  # padding is hidden from its own row too
    lowest = positions.where(real, positions.max()).amin(1, keepdim=True)
    # A mask that already hides all earlier tokens from a start is left to decide what follows it.
    return real & (positions == lowest) & visible.tril(-1).any(2)


def attention(
    inputs: Sequence[Tensor], mask: Tensor | None, starts: Tensor, scale: float | None, causal: bool
) -> Tensor:
    """The drop-in, with each key also hidden from the rows after and before its document."""
    document = starts.cumsum(1)
    ends = [torch.searchsorted(document, document, right=side) for side in (True, False)]
    ranges = torch.stack(ends[:1] if causal else ends, -1)[:, None].int()
    (inputs, masks, options), _ = _arguments.of_drop_in(inputs, mask, scale, False, True)
    masks = ranges, *(masks or _ops.NO_MASKS)[1:]
    out: Tensor = _ops.forward(inputs, masks, options._replace(causal=causal))
    return out.transpose(1, 2)
