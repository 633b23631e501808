"""flash_ref as the attention of a Hugging Face Transformers model.

`python hugging_face.py` runs distilgpt2 on a padded batch with the stock attention and with ours,
and fails unless the logits, the parameter gradients and the greedy text agree.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoModelForCausalLM,
    AutoTokenizer,
)
from transformers.masking_utils import sdpa_mask

import flash_ref

NAME = "tiled"  # Transformers takes any name with "flash" in it for the flash-attn package
MODEL = "distilbert/distilgpt2"
PROMPTS = ["Attention is", "The fastest way to multiply two large matrices is to", "Once upon a"]


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    for feature in "softcap", "position_bias", "s_aux":
        if extras.get(feature) is not None:
            raise NotImplementedError(f"flash_ref has no {feature}")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # A mask already holds the causal triangle, and a single new token sees the whole cache.
    is_causal = bool(is_causal) and attention_mask is None and query.shape[2] > 1
    out = flash_ref.scaled_dot_product_attention(
        query, key, value, attention_mask, dropout, is_causal, scale=scaling, enable_gqa=True
    )
    return out.transpose(1, 2).contiguous(), None


AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, sdpa_mask)  # without it, padding would be visible


def run(implementation: str, device: str) -> tuple[Tensor, dict[str, Tensor], list[str]]:
    """The real tokens' logits, each parameter's gradient, and the greedy continuations."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation=implementation)
    model.to(device).eval()  # eval() turns dropout off
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt").to(device)
    real = batch.attention_mask.bool()
    logits = model(**batch).logits
    predicts = real[:, :-1]
    torch.nn.functional.cross_entropy(
        logits[:, :-1][predicts], batch.input_ids[:, 1:][predicts]
    ).backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    tokens = model.generate(
        **batch, max_new_tokens=12, do_sample=False, pad_token_id=tokenizer.pad_token_id
    )
    return logits[real], gradients, tokenizer.batch_decode(tokens, skip_special_tokens=True)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    stock_logits, stock_gradients, stock_text = run("sdpa", device)
    logits, gradients, text = run(NAME, device)
    torch.testing.assert_close(logits, stock_logits, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(gradients, stock_gradients, rtol=1e-4, atol=1e-4)
    assert text == stock_text, (text, stock_text)
    print("The logits, the gradients and this text match the stock attention's:")
    print(*map(repr, text), sep="\n")


if __name__ == "__main__":
    main()
