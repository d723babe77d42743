"""A boosted model saves, exports, and loads without this library."""

import pytest
import torch
from networks import small_resnet
from safetensors.torch import load_file, save_file
from support import assert_same, pinned, sgd

import sooner
from sooner.compat import AutoBoost


def test_a_boosted_model_saves_exports_and_loads_into_its_plain_class(transformers, tmp_path):
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
    model, tokens = transformers.GPT2LMHeadModel(config), torch.arange(32).view(4, 8)
    optimizer = torch.optim.AdamW(model.parameters())
    run = sooner.boost(model, optimizer, "fast", config={"muon": {}}, total_steps=2)
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    model.eval().save_pretrained(tmp_path)
    expected = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)(tokens).logits
    assert "muon" in run.applied
    assert_same(model(tokens).logits, expected)
    torch.testing.assert_close(
        torch.export.export(model, (tokens,)).module()(tokens).logits, expected
    )


@pytest.mark.parametrize("level", ["safe", "fast", "O1"])
def test_in_mid_run_with_safetensors_and_export(level, tmp_path):
    model, images = small_resnet(), torch.randn(4, 3, 32, 32)
    optimizer = sgd(model)
    config = None if level == "O1" else pinned(channels_last=True, bfloat16=True)
    sooner.boost(model, optimizer, level, config=config, total_steps=10)
    for _ in range(6):
        model(images).square().mean().backward()
        optimizer.step()
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    plain = small_resnet()
    if level == "O1":
        AutoBoost("O1").network_auto_process_eval(plain)
    plain.load_state_dict(load_file(tmp_path / "model.safetensors"))
    expected = plain.eval()(images)
    torch.testing.assert_close(model.eval()(images), expected)
    torch.testing.assert_close(torch.export.export(model, (images,)).module()(images), expected)
