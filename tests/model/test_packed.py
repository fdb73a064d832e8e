"""Weights that are published in MXFP4 or FP8 blocks, against transformers' own unpacking."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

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


def test_any_slice_of_mxfp4_experts(tmp_path):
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
        assert torch.equal(source.packed["experts.down_proj"][box], expected[box])


def test_any_slice_of_fp8_blocks_whose_last_ones_are_partial(tmp_path):
    torch.manual_seed(0)
    values, scales, expected = fp8((24, 48))
    source = publish(tmp_path / "model", {"w": values[:20, :40].contiguous(), "w_scale_inv": scales}, FP8)
    for box in slice(None), (slice(7, 9), slice(15, 33)), (slice(17, 20), slice(1, 40, 2)):
        assert torch.equal(source.packed["w"][box], expected[:20, :40][box])


def test_an_fp8_model_trains_and_exports_as_its_unpacked_twin(tmp_path):
    for name in "packed", "plain":
        models.make_model(tmp_path / name)
    packed, plain = (load_file(tmp_path / "plain" / "model.safetensors") for _ in range(2))
    for name in [name for name in plain if name.endswith("proj.weight")]:
        packed[name], packed[f"{name}_scale_inv"], plain[name] = fp8(plain[name].shape)
    publish(tmp_path / "packed", packed, FP8)
    save_file(plain, tmp_path / "plain" / "model.safetensors", metadata={"format": "pt"})
    exports = []
    for name in "packed", "plain":
        options = f"model.path={tmp_path / name}", "peft=lora", "trainer.max_steps=1", "data.val_fraction=0"
        exports.append(models.train(tmp_path / f"{name}-run", *options).output_dir / "hf")
    torch.testing.assert_close(
        *(load_file(folder / "model.safetensors") for folder in exports), rtol=0, atol=0
    )
    assert "quantization_config" not in json.loads((exports[0] / "config.json").read_text())


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ({"quant_method": "gptq"}, "quantized with gptq"),
        ({"quant_method": "fp8"}, "quantized with fp8"),
        (FP8, r"has no w_scale_inv of shape \(1, 1\)"),
    ],
)
def test_what_cannot_be_unpacked_is_refused(tmp_path, quantization, message):
    with pytest.raises(NemoLiteError, match=f"{message}.*Take the original"):
        _ = publish(tmp_path / "model", {"w": fp8((8, 16))[0]}, quantization).tensors
