"""The table of cases. Each belongs to a section, and peers.py says who takes part in which."""

from dataclasses import dataclass
from itertools import product

from flash_ref import PATTERNS

DENSE_MASKS = PADDED, LEFT_PADDED, DENSE_BIAS = "causal+padding", "left padding", "per-head bias"


@dataclass(frozen=True)
class Case:
    section: str
    batch: int  # for packed, the number of sequences
    heads: int
    kv_heads: int
    seq: int  # for packed, the bound on their lengths
    dim: int  # for softmax, the length of a row
    mask: str = "full"
    dtype: str = "bfloat16"
    seq_k: int | None = None  # only where it differs from seq
    scores: str = ""  # for trained, how they depart from those of normal inputs

    @property
    def label(self) -> str:
        if self.section == "masks":
            return self.mask
        if self.section == "softmax":
            return str((self.batch, self.heads, self.seq, self.dim))
        heads = f"{self.heads}" + (f"/{self.kv_heads}" if self.kv_heads != self.heads else "")
        dtype = {"bfloat16": "", "float16": "fp16", "float32": "fp32"}[self.dtype]
        if self.section == "packed":
            return f"{self.batch} sequences under {self.seq}, h{heads} d{self.dim} {self.mask}"
        seq = f"{self.seq}" + (f" over {self.seq_k}" if self.seq_k else "")
        words = f"b{self.batch} h{heads} seq {seq} d{self.dim}", self.mask, dtype, self.scores
        return " ".join(filter(None, words))

    @property
    def ours(self) -> str:
        """The contender whose speed-up is reported."""
        return "flash-cuda" if self.section == "portable" else "flash"

    @property
    def rate_unit(self) -> str:
        return "TB/s" if self.section == "softmax" else "TFLOP/s"

    @property
    def on_cpu(self) -> bool:
        return self.section.startswith("cpu")

    @property
    def has_backward(self) -> bool:
        return not self.section.endswith("decode")


BOTH = "full", "causal"
TRAINED = "wide", "recent", "sink"
NAMED = [
    Case("dense", 1, 8, 8, 8192, 64, "causal"),  # the headline shape
    Case("dense", 1, 8, 8, 8192, 64),
    Case("dense", 1, 4, 4, 32768, 128, "causal"),
    Case("dense", 2, 14, 1, 8192, 128, "causal"),
    Case("dense", 2840, 16, 4, 32, 128, "causal"),
    Case("dense", 2, 16, 16, 8192, 80, "causal"),
]
GRID_TOKENS, GRID_WIDTH = 16384, 2048
GRID = [
    Case("dense", GRID_TOKENS // seq, GRID_WIDTH // dim, GRID_WIDTH // dim, seq, dim, mask)
    for dim, mask, seq in product((64, 128, 256), BOTH, (1024, 4096, 16384))
]
CASES = [
    *NAMED,
    *GRID,
    Case("models", 8, 12, 12, 1024, 64, "causal"),  # GPT-2
    Case("models", 32, 12, 12, 512, 64),  # BERT
    Case("models", 128, 12, 12, 197, 64),  # ViT
    Case("models", 64, 6, 6, 256, 64, "causal"),
    Case("models", 1, 32, 8, 8192, 128, "causal"),  # Llama
    Case("models", 1, 32, 8, 1024, 128, "causal"),
    Case("models", 4, 32, 32, 4096, 32),
    Case("models", 4, 32, 32, 4096, 96, "causal"),
    Case("models", 2, 16, 16, 4096, 192, "causal"),
    Case("models", 8, 16, 16, 1024, 72),
    Case("models", 1, 8, 8, 1024, 64),
    *(Case("trained", 1, 8, 8, 8192, 64, "causal", scores=scores) for scores in TRAINED),
    *(Case("trained", 4, 16, 16, 4096, 128, "causal", scores=scores) for scores in TRAINED),
    Case("crowded", 1, 8, 8, 8192, 64, "causal"),
    *(Case("crowded", 4, 16, 16, 4096, 128, mask) for mask in BOTH),
    Case("crowded", 8, 12, 12, 1024, 64, "causal"),
    *(Case("masks", 2, 16, 16, 8192, 128, name) for name in PATTERNS),
    *(Case("dense-mask", 8, 12, 12, 1024, 64, mask) for mask in DENSE_MASKS),
    *(Case("dense-mask", 2, 32, 32, 4096, 128, mask) for mask in DENSE_MASKS),
    Case("decode", 1, 32, 8, 1, 128, seq_k=32768),
    Case("decode", 16, 32, 8, 1, 128, seq_k=4096),
    Case("decode", 64, 12, 12, 1, 64, seq_k=1024),
    Case("decode", 1, 2, 1, 1, 128, seq_k=33792),
    Case("decode", 16, 32, 8, 4, 128, seq_k=4096),
    Case("decode", 4, 32, 8, 8, 128, seq_k=8192),
    Case("decode", 1, 32, 8, 128, 128, seq_k=32768),
    Case("packed", 640, 16, 16, 200, 128, "causal"),
    Case("packed", 32, 16, 16, 2000, 128, "causal"),
    Case("packed", 8, 16, 16, 8000, 128, "causal"),
    Case("deterministic", 1, 8, 8, 8192, 64, "causal"),
    Case("deterministic", 4, 16, 16, 4096, 128),
    Case("deterministic", 1, 32, 8, 8192, 128, "causal"),
    Case("portable", 1, 8, 8, 8192, 64, "causal"),
    Case("portable", 4, 32, 32, 4096, 64),
    Case("portable", 4, 16, 16, 4096, 128),
    Case("portable", 2, 14, 1, 8192, 128, "causal"),
    Case("portable", 2, 16, 16, 8192, 80, "causal"),
    Case("portable", 4, 8, 8, 4096, 256, "causal"),
    Case("alibi", 4, 32, 32, 4096, 64, "causal"),
    Case("alibi", 4, 16, 16, 4096, 128, "causal"),
    Case("bias", 4, 32, 32, 4096, 64, dtype="float16"),
    Case("bias", 4, 16, 16, 4096, 128, dtype="float16"),
    Case("off-grid", 4, 32, 32, 3000, 64, "causal"),
    Case("off-grid", 4, 16, 16, 3000, 128),
    Case("off-grid", 2, 16, 16, 6144, 128, "causal"),
    Case("off-grid", 4, 16, 16, 4096, 128, "causal", "float16"),
    Case("softmax", 32, 16, 16, 512, 128, dtype="float16"),
    Case("softmax", 2, 16, 16, 1234, 1234, dtype="float16"),
    Case("softmax", 2, 16, 16, 2048, 2048, dtype="float16"),
    Case("softmax", 2, 16, 16, 2322, 7234, dtype="float16"),
    Case("softmax", 2, 16, 16, 2348, 8192, dtype="float16"),
    *(Case("fp32", 1, 8, 8, 8192, 64, mask, "float32") for mask in BOTH),
    *(Case("cpu", 1, 8, 8, seq, 64, mask, "float32") for seq, mask in product((2048, 8192), BOTH)),
    Case("cpu-decode", 1, 9, 3, 1, 64, dtype="float32", seq_k=4096),
    Case("overhead", 1, 1, 1, 16, 64),  # on an H100 this one goes to cuda, and the next to hopper
    Case("overhead", 1, 16, 16, 2048, 64),
]

SECTIONS = {case.section: [c for c in CASES if c.section == case.section] for case in CASES}
SETS = SECTIONS | {"named": NAMED, "grid": GRID}  # what --sections can choose
