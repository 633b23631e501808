"""What is compared: the shapes of each section, and who takes part."""

from dataclasses import dataclass
from itertools import product

from .patterns import NAMES


@dataclass(frozen=True)
class Case:
    section: str
    batch: int
    heads: int
    kv_heads: int
    seq: int
    dim: int  # for softmax, the length of a row
    mask: str = "full"
    dtype: str = "bfloat16"

    @property
    def label(self) -> str:
        if self.section == "masks":
            return self.mask
        if self.section == "softmax":
            return str((self.batch, self.heads, self.seq, self.dim))
        heads = f"{self.heads}" + (f"/{self.kv_heads}" if self.kv_heads != self.heads else "")
        dtype = {"bfloat16": "", "float16": " fp16", "float32": " fp32"}[self.dtype]
        return f"b{self.batch} h{heads} seq {self.seq} d{self.dim} {self.mask}{dtype}"


BOTH = "full", "causal"
GRID_TOKENS, GRID_WIDTH = 16384, 2048
GRID = [
    Case("dense", GRID_TOKENS // seq, GRID_WIDTH // dim, GRID_WIDTH // dim, seq, dim, mask)
    for dim, mask, seq in product((64, 128, 256), BOTH, (1024, 4096, 16384))
]
SOFTMAX_SHAPES = (
    (32, 16, 512, 128),
    (2, 16, 1234, 1234),
    (2, 16, 2048, 2048),
    (2, 16, 2322, 7234),
    (2, 16, 2348, 8192),
)
CASES = [
    Case("dense", 1, 8, 8, 8192, 64, "causal"),
    Case("dense", 1, 8, 8, 8192, 64),
    Case("dense", 1, 4, 4, 32768, 128, "causal"),
    Case("dense", 2, 14, 1, 8192, 128, "causal"),
    Case("dense", 2840, 16, 4, 32, 128, "causal"),
    Case("dense", 2, 16, 16, 8192, 80, "causal"),
    *GRID,
    *(Case("masks", 2, 16, 16, 8192, 128, name) for name in NAMES),
    *(Case("softmax", b, h, h, q, k, dtype="float16") for b, h, q, k in SOFTMAX_SHAPES),
    *(Case("fp32", 1, 8, 8, 8192, 64, mask, "float32") for mask in BOTH),
    Case("bias", 4, 32, 32, 4096, 64, dtype="float16"),
    Case("bias", 4, 16, 16, 4096, 128, dtype="float16"),
    Case("off-grid", 4, 32, 32, 3000, 64, "causal"),
    Case("off-grid", 4, 16, 16, 3000, 128),
    Case("off-grid", 2, 16, 16, 6144, 128, "causal"),
    Case("off-grid", 4, 16, 16, 4096, 128, "causal", "float16"),
    *(Case("cpu", 1, 8, 8, seq, 64, mask, "float32") for seq, mask in product((2048, 8192), BOTH)),
    Case("overhead", 1, 1, 1, 16, 64),  # on an H100 this one goes to cuda, and the next to hopper
    Case("overhead", 1, 16, 16, 2048, 64),
]

# Each section's contenders. Those named flash... are ours; their output is checked.
SECTIONS = {
    "dense": ("flash", "flash-cuda", "cudnn", "fa2"),
    "masks": ("flash", "flex"),
    "softmax": ("flash", "compiled", "eager"),
    "fp32": ("flash", "efficient", "by-hand"),
    "bias": ("flash", "flash-no-bias", "cudnn"),
    "off-grid": ("flash", "cudnn", "fa2"),
    "cpu": ("flash", "pytorch"),
    "overhead": ("flash", "pytorch"),
}
