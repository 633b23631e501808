"""The Transformers example, which downloads distilgpt2."""

from unittest.mock import patch

import pytest

import flash_ref


def test_distilgpt2_matches_the_stock_attention():
    pytest.importorskip("transformers")
    import hugging_face

    ours = flash_ref.scaled_dot_product_attention
    with patch.object(flash_ref, "scaled_dot_product_attention", wraps=ours) as spy:
        hugging_face.main()
    assert spy.called
