"""Weights that are published in MXFP4 or FP8 blocks, against transformers' own dequantizing."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from nemo_lite.hf.language_model import load_language_model
from nemo_lite.hf.quantized_files import Stored
from nemo_lite.hf.source import TINY_MODEL, ModelSource
from nemo_lite.support.errors import NemoLiteError
from tests import models
from tests.settings import settings_for

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [8, 16]}


def publish(folder, tensors, quantization):
    if not folder.exists():
        shutil.copytree(TINY_MODEL, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return ModelSource.open(settings_for(f"model.path={folder}").model)


def fp8(shape):
    values = (torch.randn(shape) * 50).to(torch.float8_e4m3fn)
    scales = (torch.rand(shape[0] // 8, shape[1] // 16) + 0.5) / 1000
    return values, scales, Fp8Dequantize(None)._dequantize_one(values, scales)


def test_any_slice_of_mxfp4_experts(tmp_path, monkeypatch):
    torch.manual_seed(0)
    blocks = torch.randint(256, (3, 10, 4, 16), dtype=torch.uint8)
    scales = torch.randint(100, 140, (3, 10, 4), dtype=torch.uint8)
    tensors = {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales}
    source = publish(tmp_path / "model", tensors, {"quant_method": "mxfp4"})
    expected = convert_moe_packed_tensors(blocks, scales)
    assert {name: shape for name, (_, shape) in source.tensors.items()} == {
        "experts.down_proj": expected.shape
    }
    for box in slice(None), (slice(1, 2), slice(20, 70)), (slice(0, 3), slice(96, 128), slice(1, 10, 2)):
        assert torch.equal(source.quantized["experts.down_proj"][box], expected[box])

    shapes_read, read = [], Stored.read
    monkeypatch.setattr(Stored, "read", lambda *given: shapes_read.append(read(*given).shape) or read(*given))
    _ = source.quantized["experts.down_proj"][1:2, 32:64]
    assert shapes_read == [(1, 10, 1, 16), (1, 10, 1)]  # That is one block of one expert.


def test_any_slice_of_fp8_blocks_whose_last_ones_are_partial(tmp_path):
    torch.manual_seed(0)
    values, scales, expected = fp8((24, 48))
    source = publish(tmp_path / "model", {"w": values[:20, :40].contiguous(), "w_scale_inv": scales}, FP8)
    for box in slice(None), (slice(7, 9), slice(15, 33)), (slice(17, 20), slice(1, 40, 2)):
        assert torch.equal(source.quantized["w"][box], expected[:20, :40][box])


def twins(folder, method, config=None):
    """The folders `quantized` and `plain` hold the same model. Returns the source of the first."""
    if method == "mxfp4":
        config = models.FAMILIES["gpt_oss"] | {"intermediate_size": 32}
    for name in "quantized", "plain":
        models.make_model(folder / name, **config or {})
    quantized, plain = (load_file(folder / "plain" / "model.safetensors") for _ in range(2))
    for name, weight in list(plain.items()):
        if method == "fp8" and name.endswith(("down_proj.weight", "q_proj.weight")):
            quantized[name], quantized[f"{name}_scale_inv"], plain[name] = fp8(weight.shape)
        elif method == "mxfp4" and ".experts." in name and name.endswith("_proj"):
            experts, inputs, outputs = quantized.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
            quantized |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            plain[name] = convert_moe_packed_tensors(blocks, scales).float().contiguous()
    save_file(plain, folder / "plain" / "model.safetensors", metadata={"format": "pt"})
    return publish(folder / "quantized", quantized, FP8 if method == "fp8" else {"quant_method": method})


@pytest.mark.parametrize(
    ("method", "options"),
    [("fp8", "peft=lora"), ("mxfp4", "peft=lora"), ("mxfp4", "model.backend=transformers")],
)
def test_a_quantized_model_trains_and_exports_as_its_plain_twin(tmp_path, method, options):
    assert twins(tmp_path, method).quantized
    exports = []
    for name in "quantized", "plain":
        given = f"model.path={tmp_path / name}", options, "trainer.max_steps=1", "data.val_fraction=0"
        exports.append(models.train(tmp_path / f"{name}-run", *given, "data.global_batch_size=2").hf_dir)
    ours, expected = (transformers.AutoModelForCausalLM.from_pretrained(folder) for folder in exports)
    torch.testing.assert_close(ours.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert "quantization_config" not in json.loads((exports[0] / "config.json").read_text())


@pytest.mark.parametrize(("method", "config"), [("fp8", models.WITH_TOWERS["qwen3_5"]), ("mxfp4", None)])
def test_replies_come_from_the_weights_that_training_reads(tmp_path, method, config):
    ours = load_language_model(twins(tmp_path, method, config), torch.float32, [torch.device("cpu")])
    expected = type(ours).from_pretrained(tmp_path / "plain", dtype=torch.float32)
    torch.testing.assert_close(ours.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ({"quant_method": "gptq"}, "quantized with gptq"),
        ({"quant_method": "fp8"}, "quantized with fp8"),
        (FP8, r"has no w_scale_inv of shape \(1, 1\)"),
    ],
)
def test_what_cannot_be_dequantized_is_refused(tmp_path, quantization, message):
    with pytest.raises(NemoLiteError, match=f"{message}.*Take the original"):
        _ = publish(tmp_path / "model", {"w": fp8((8, 16))[0]}, quantization).tensors
