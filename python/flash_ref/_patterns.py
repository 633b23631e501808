"""The named masks of `flash --mask`, as FlashMask ranges. support/common/patterns.h has them."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from ._library import ask, c_api
from ._ops import is_traced

_TABLE = ask("flash_patterns")
_MAX_LENGTH = 1 << 30

# Each pattern, and the arguments that shape it.
PATTERNS: dict[str, tuple[str, ...]] = {name: tuple(_TABLE[name]["arguments"]) for name in _TABLE}


def _allocate(name: str, _seq: int, seq_k: int, *_: object) -> Tensor:
    return torch.empty(1, 1, seq_k, _TABLE[name]["columns"], dtype=torch.int32, device="cpu")


def _ranges(
    name: str, seq: int, seq_k: int, window: int | None, docs: list[int] | None, seed: int
) -> Tensor:
    """The sizes are checked here, because a traced program knows them only when it runs."""
    if min(seq, seq_k, 1 if window is None else window) < 1 or max(seq, seq_k) > _MAX_LENGTH:
        raise ValueError(
            f"seq, seq_k and window are {seq}, {seq_k} and {window}: give 1 or more, up to 2^30"
        )
    lengths = [] if docs is None else [*docs] or [seq_k]
    if min(lengths, default=1) < 1 or sum(lengths) > seq_k:
        raise ValueError(f"docs must be positive lengths that add up to at most the {seq_k} keys")
    ranges = _allocate(name, seq, seq_k)
    sizes = int(seq), int(seq_k), int(min(window or 0, seq_k))
    documents = (ctypes.c_int * len(lengths))(*map(int, lengths)), len(lengths)
    address = ctypes.c_void_p(ranges.data_ptr())
    c_api.flash_pattern(name.encode(), *sizes, *documents, ctypes.c_uint64(seed), address)
    return ranges


_ranges_op = torch.library.custom_op("flash_ref::pattern", _ranges, mutates_args=())
_ranges_op.register_fake(_allocate)


def pattern(
    name: str,
    seq: int,
    seq_k: int | None = None,
    *,
    window: int | None = None,
    docs: Sequence[int] | None = None,
    seed: int | None = None,
    device: torch.device | str | None = None,
) -> tuple[Tensor | None, bool]:
    """The `ranges` and `causal` arguments of `attention` for one of PATTERNS.

    seq_k: seq unless given. Query i stands at position i + seq_k - seq.
    window: the size of the pattern's window or prefix; in proportion to seq_k unless given.
    docs: the documents' lengths, likewise. Any keys left over form one more document.
    seed: chooses the keys that random-eviction evicts; 0 unless given.
    """
    if name not in PATTERNS:
        raise ValueError(f"there is no pattern {name!r}: choose from {', '.join(PATTERNS)}")
    for argument, value in {"window": window, "docs": docs, "seed": seed}.items():
        if value is not None and argument not in PATTERNS[name]:
            raise ValueError(f"the {name} pattern has no {argument}: leave it out")
    signed_seed = (int(seed or 0) + 2**63) % 2**64 - 2**63  # an operator's integers are signed
    sizes = seq, seq if seq_k is None else seq_k, window, None if docs is None else [*docs]
    ranges = (_ranges_op if is_traced() else _ranges)(name, *sizes, signed_seed)
    causal, columns = _TABLE[name]["causal"], _TABLE[name]["columns"]
    return torch.as_tensor(ranges, device=device) if columns else None, causal
