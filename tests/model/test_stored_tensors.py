import json
from unittest import mock

import torch
from safetensors.torch import save_file

from nemo_lite.hf import stored_tensors
from nemo_lite.hf.stored_tensors import mapped_tensor


def test_a_header_is_parsed_once_until_its_file_changes(tmp_path, monkeypatch):
    kinds = torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.uint8, torch.int64
    tensors = {str(kind): torch.arange(15).view(3, 5).to(kind) for kind in kinds}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.ones(0, 4)}
    save_file(tensors, path := tmp_path / "model.safetensors")
    monkeypatch.setattr(stored_tensors, "safe_open", opened := mock.Mock(wraps=stored_tensors.safe_open))
    mapped_tensor(path, "scalar").zero_()  # The next reader must not see this.
    for name, expected in tensors.items():
        found = mapped_tensor(path, name)
        assert found.dtype == expected.dtype and torch.equal(found.float(), expected.float())
    assert opened.call_count == 1
    save_file({"scalar": torch.ones(2)}, path)
    assert mapped_tensor(path, "scalar").tolist() == [1, 1]


def test_values_need_not_be_aligned_as_in_files_of_early_writers(tmp_path):
    header = json.dumps({"w": {"dtype": "F32", "shape": [64], "data_offsets": [0, 256]}}).ljust(81).encode()
    (path := tmp_path / "old.safetensors").write_bytes(
        len(header).to_bytes(8, "little") + header + torch.arange(64.0).numpy().tobytes()
    )
    assert torch.equal(mapped_tensor(path, "w").bfloat16(), torch.arange(64.0).bfloat16())
