"""flash_ref.transformers beside "sdpa": on tiny random models, and on the downloaded distilgpt2."""

import itertools
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

import flash_ref

transformers = pytest.importorskip("transformers")
adapter = pytest.importorskip("flash_ref.transformers")

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 32, "pad_token_id": 0}
SETTINGS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 4},
    "gemma2": GROUPED,
    "gemma4_text": GROUPED
    | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 8}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2}
    | {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8},
    "minimax_m3_vl_text": GROUPED
    | {"layer_types": ["minimax_m3_sparse"] * 2, "mlp_layer_types": ["dense"] * 2}
    | {"dense_intermediate_size": 32, "index_block_size": 2, "index_topk_blocks": 2},
    "bert": {"intermediate_size": 32},
    "t5": {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 2},
}
KINDS = {"bert": "AutoModelForMaskedLM", "t5": "AutoModelForSeq2SeqLM"}


def tiny(name, implementation=adapter.NAME, device="cpu", **settings):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this version of Transformers has no {name}")
    config = transformers.AutoConfig.for_model(name, **SIZES | SETTINGS.get(name, {}) | settings)
    kind = getattr(transformers, KINDS.get(name, "AutoModelForCausalLM"))
    torch.manual_seed(0)
    model = kind.from_config(config, attn_implementation=implementation)
    for weight in model.parameters():
        if weight.dim() > 1:
            torch.nn.init.normal_(weight, std=0.2)  # large enough for attention to matter
    return model.to(device).eval()


def assert_like_sdpa(name, device, run):
    ours, theirs = (run(tiny(name, kind, device)) for kind in (adapter.NAME, "sdpa"))
    assert_close(ours, theirs, atol=2e-4, rtol=2e-4)


@pytest.fixture
def tokens(device):
    return torch.randint(3, 64, (2, 9), generator=torch.Generator().manual_seed(0)).to(device)


@pytest.mark.parametrize("name", ["gpt2", "llama", "mistral", "bert", "t5"])
@pytest.mark.parametrize("padding", [0, 3])
def test_logits_and_gradients(device, tokens, name, padding):
    real = torch.ones_like(tokens, dtype=torch.bool)
    real[0, :padding] = False
    extras = {"decoder_input_ids": tokens} if name == "t5" else {}

    def run(model):
        for path, weight in model.named_parameters():
            weight.requires_grad_("relative_attention_bias" not in path)
        logits = model(tokens, attention_mask=real, **extras).logits[real]
        logits.square().mean().backward()
        return logits, [weight.grad for weight in model.parameters()]

    assert_like_sdpa(name, device, run)


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma4_text"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation(device, tokens, name, cache):
    settings = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    settings |= {"cache_implementation": cache, "disable_compile": True}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    assert_like_sdpa(name, device, lambda model: model.generate(tokens, **settings).logits)


def test_a_model_that_keeps_only_its_last_queries(device, tokens):
    assert_like_sdpa("gemma4_text", device, lambda model: model(tokens, logits_to_keep=4).logits)


def test_left_padding_in_a_float_mask_gives_eagers_gradients(device, tokens):
    """The padding's own rows have the lowest float on every key, and count in the loss."""
    visible = torch.ones(1, 1, 6, 6, dtype=torch.bool, device=device).tril()
    visible[..., :2] = False
    mask, row = torch.where(visible, 0, torch.finfo(torch.float32).min), tokens[:1, :6]

    def gradients(kind):
        model = tiny("gpt2", kind, device, num_hidden_layers=1)
        model(row, attention_mask=mask, labels=row).loss.backward()
        return [weight.grad for weight in model.parameters()]

    assert_close(gradients(adapter.NAME), gradients("eager"), atol=1e-5, rtol=1e-5)


def packed_row(tokens, given, before=0, after=0):
    """The arguments for documents of 3 and 6 tokens between padding, and which tokens are real."""
    real = torch.tensor([[0] * before + [1] * 9 + [0] * after], device=tokens.device).bool()
    positions = tokens.new_tensor([[0] * before + [*range(3), *range(6)] + [0] * after])
    starts = tokens.new_tensor([0, before + 3, before + 9], dtype=torch.int32)
    arguments = {"input_ids": real.long().masked_scatter(real, tokens[0])}
    arguments |= {"attention_mask": real} if before or after else {}
    arguments |= {"position_ids": positions} if "positions" in given else {}
    arguments |= {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts} if "lengths" in given else {}
    return arguments, real


def assert_kept_apart(model, tokens, arguments, real, run):
    def with_gradients(logits):
        return logits, torch.autograd.grad(logits.square().mean(), [*model.parameters()])

    alone = torch.cat([model(document[None]).logits[0] for document in tokens[0].split([3, 6])])
    packed = run(**arguments).logits[real]
    assert_close(with_gradients(packed), with_gradients(alone), atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("padding", [(0, 0), (2, 0), (0, 2)])
@pytest.mark.parametrize(
    ("name", "given"),
    [
        *itertools.product(["llama", "mistral"], ["lengths", "positions"]),
        *itertools.product(["gpt2"], ["positions", "lengths and positions"]),
        ("bert", "lengths and positions"),
    ],
)
def test_packed_documents_have_their_own_logits(device, tokens, name, given, padding):
    model, (arguments, real) = tiny(name, device=device), packed_row(tokens, given, *padding)
    for use_cache in False, True:
        assert_kept_apart(model, tokens, arguments | {"use_cache": use_cache}, real, model)


@pytest.mark.parametrize("given", ["lengths", "positions"])
def test_and_so_they_do_when_compiled(device, tokens, given):
    model = tiny("mistral", device=device, num_hidden_layers=1)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_kept_apart(model, tokens, *packed_row(tokens, given, after=2), compiled)


def test_each_row_of_a_batch_has_its_own_documents(device, tokens):
    model, lengths = tiny("llama", device=device), [3, 6, 1, 1, 7]
    alone = torch.cat([model(x[None]).logits[0] for x in tokens.flatten().split(lengths)])
    starts = tokens.new_tensor([0, *itertools.accumulate(lengths)])
    positions = torch.arange(9, device=device).repeat(2, 1)
    model(tokens, position_ids=positions)  # what was learnt of these must not outlive their values
    positions.view(-1).copy_(torch.cat([torch.arange(n) for n in lengths]))
    for packed in {"position_ids": positions}, {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}:
        assert_close(model(tokens, **packed).logits.flatten(0, 1), alone, atol=2e-4, rtol=2e-4)


def test_positions_that_restart_for_other_reasons_change_nothing(device, tokens):
    real = tokens.new_tensor([[1, 1, 1, 0, 0, 1, 1, 1, 1]])  # as in a batch of conversations
    gap = {"attention_mask": real, "position_ids": (real.cumsum(1) - 1) * real}
    visible = torch.ones(1, 1, 9, 9, dtype=torch.bool, device=device).tril()
    visible[..., 3:6, :3] = False  # two passages, and a question that sees both
    positions = tokens.new_tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5]])
    passages = {"attention_mask": visible, "position_ids": positions}
    for arguments in gap, passages:
        assert_like_sdpa("llama", device, lambda model, a=arguments: model(tokens[:1], **a).logits)


def test_packing_that_cannot_be_honoured_is_refused():
    model, tokens = tiny("llama"), torch.arange(9)[None]
    lengths, positions = (packed_row(tokens, given)[0] for given in ("lengths", "positions"))
    for arguments in lengths, positions:
        with pytest.raises(RuntimeError, match="use_cache=False"):
            model(**arguments, past_key_values=transformers.StaticCache(model.config, 20))
    with pytest.raises(RuntimeError, match="rise from 0"):
        model(**lengths | {"input_ids": tokens[:, :8]})


@pytest.mark.parametrize("name", ["bloom", "xglm", "gpt_neox_japanese"])
def test_a_model_that_never_calls_us_is_refused(name):
    with pytest.raises(ValueError, match=r'does not support flash_ref.*"eager"'):
        tiny(name)
    tiny(name, "eager")


def test_so_is_one_whose_layers_have_their_own_classes():
    with (
        pytest.raises(ValueError, match=r'SamVisionAttention does not support.*"eager"'),
        torch.device("meta"),
    ):
        transformers.AutoModel.from_config(transformers.SamConfig(), attn_implementation="tiled")


def test_so_is_one_that_calls_sdpa_by_itself():
    with (
        patch.object(transformers.BloomPreTrainedModel, "_supports_sdpa", True),
        pytest.raises(ValueError, match="does not support flash_ref"),
    ):
        tiny("bloom")


@pytest.mark.parametrize(
    ("name", "message"),
    [("gemma2", "softcap|does not support"), ("minimax_m3_vl_text", "block_indices")],
)
def test_a_model_with_another_kind_of_attention_is_refused(tokens, device, name, message):
    with pytest.raises((NotImplementedError, ValueError), match=f'({message}).*"eager"'):
        tiny(name, device=device)(tokens)


def test_refusals_say_what_to_do(device, tokens):
    with pytest.raises(NotImplementedError, match="set attn_pdrop to 0"):
        tiny("gpt2", device=device).train()(tokens)
    tiny("gpt2", device=device, attn_pdrop=0).train()(tokens)
    with pytest.raises(NotImplementedError, match="set dropout_rate to 0"):
        tiny("t5", device=device).train()(tokens, decoder_input_ids=tokens)
    with pytest.raises(NotImplementedError, match="freeze"):
        tiny("t5", device=device)(tokens, decoder_input_ids=tokens)
    with pytest.raises(NotImplementedError, match=r"has no novelty.*IGNORED"):
        tiny("llama", device=device)(tokens, novelty=1)


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "t5"])
def test_attention_weights_are_refused(device, tokens, name):
    extras = {"decoder_input_ids": tokens} if name == "t5" else {}
    with pytest.raises(NotImplementedError, match=r'output_attentions.*"eager"'):
        tiny(name, device=device)(tokens, output_attentions=True, **extras)


def test_the_dropout_that_is_named_is_in_the_models_config(tokens):
    part = SIZES | {"intermediate_size": 32, "attention_dropout": 0.1, "dropout": 0.1}
    config = transformers.CLIPConfig(text_config=part, vision_config=part)
    clip = transformers.AutoModel.from_config(config, attn_implementation=adapter.NAME).train()
    with pytest.raises(NotImplementedError, match=r"set vision_config\.attention_dropout to 0"):
        clip(tokens.cpu(), torch.zeros(1, 3, 224, 224))
    edited = tiny("gpt2").train()
    edited.config.attn_pdrop = 0  # too late
    with pytest.raises(NotImplementedError, match=r"set attn_pdrop to 0 .* before loading"):
        edited(tokens.cpu())


def test_distilgpt2_matches_the_stock_attention():
    import hugging_face

    assert (hugging_face.NAME, hugging_face.attention) == ("tiled", adapter.attention)
    ours = flash_ref.scaled_dot_product_attention
    with patch.object(flash_ref, "scaled_dot_product_attention", wraps=ours) as spy:
        hugging_face.main()
    assert spy.called
