"""The variants of the transformer layer, in chunks and in training mode."""

import pytest
import torch

from cpc.nn.contexts.transformer import TransformerSettings


@pytest.mark.parametrize("norm", ["pre", "post"])
@pytest.mark.parametrize("positions", ["bias", "keys"])
def test_blocked_attention_with_negligible_dropout_equals_chunked_evaluation(norm, positions):
    sizes = {"width": 8, "heads": 2, "window": 5, "hidden": 8}
    network = TransformerSettings(**sizes, norm=norm, positions=positions, dropout=1e-12).build(8)
    latents = torch.randn(2, 300, 8)
    state = network.initial_state(2)
    expected = network.train()(latents, state)[0]
    chunks = []
    for chunk in latents.split([1, 3, 96, 200], dim=1):
        contexts, state = network.eval()(chunk, state)
        chunks.append(contexts)
    torch.testing.assert_close(torch.cat(chunks, dim=1), expected)
