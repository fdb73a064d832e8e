"""Choosing the device and the back end, and leaving the libraries as they were."""

import dataclasses
import gc
import importlib.util
import sys
import warnings
import weakref
from types import SimpleNamespace

import lightning
import pytest
import torch

from nemo_lite import NemoLiteError
from nemo_lite.backends import runtime
from nemo_lite.families.layers import Layer, Mlp
from nemo_lite.launch import hardware
from nemo_lite.parallel.layout import Layout
from tests.models import metric_lines, train, write_rows
from tests.settings import settings_for


@pytest.mark.parametrize("override", ["precision=fp8", "model.backend=te"])
def test_what_needs_a_gpu_is_refused_on_a_cpu(override, tmp_path):
    with pytest.raises(NemoLiteError, match=f"{override} needs a CUDA GPU"):
        train(tmp_path, override)


@pytest.mark.parametrize(
    ("overrides", "layout", "fuses"),
    [
        ("data.micro_batch_tokens=4096", Layout(), False),
        ("data.micro_batch_tokens=4096", Layout(gtp=2), True),
        ("data.micro_batch_tokens=8192", Layout(gtp=2), False),
        ("data.micro_batch_tokens=8192", Layout(tp=2), True),
        ("data.micro_batch_tokens=4096 peft=lora", Layout(gtp=2), False),
        ("data.micro_batch_tokens=4096 model.quantize=nf4", Layout(gtp=2), False),
    ],
)
def test_little_work_a_layer_takes_the_norm_with_fewer_launches(overrides, layout, fuses):
    model, settings = (
        SimpleNamespace(hidden_size=2048, experts=None, layers=[Layer(None, Mlp(8192))]),
        settings_for(*overrides.split()),
    )
    assert runtime.Runtime("cuda", "te", "bf16").fuses_norms(settings, model, layout) == fuses


def test_a_gpu_that_torch_cannot_use_is_an_error_and_not_a_cpu_run(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(runtime, "_gpu_is_present", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn("driver too old", stacklevel=1))
    with pytest.raises(NemoLiteError, match=r"cannot use: driver too old.*trainer\.accelerator=cpu"):
        train(tmp_path, "trainer.accelerator=auto")


def test_the_gpus_that_the_run_uses_are_checked_and_no_others(monkeypatch):
    monkeypatch.setattr(hardware, "device_type_for", lambda _: "cuda")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(7, 5), (9, 0), (7, 0)].__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_name", ["T4", "H100", "V100"].__getitem__)
    assert hardware.Hardware.resolve(settings_for("trainer.devices=[1]")).runtime.precision == "bf16"
    with pytest.raises(NemoLiteError, match="GPU 2, V100"):
        hardware.Hardware.resolve(settings_for("trainer.devices=[1,2]"))


def test_a_gpu_without_transformer_engine_or_fp8(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A100")
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    assert runtime.Runtime.resolve(settings_for("output_dir=x"), "cuda") == runtime.Runtime(
        "cuda", "torch", "bf16"
    )
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: object())
    backends = [
        runtime.Runtime.resolve(settings_for("output_dir=x", f"precision={name}"), "cuda").backend
        for name in ("bf16", "fp32")
    ]
    assert backends == ["te", "torch"]
    with pytest.raises(NemoLiteError, match=r"needs compute capability .* A100"):
        runtime.Runtime.resolve(settings_for("output_dir=x", "precision=fp8"), "cuda")


def test_a_broken_transformer_engine_is_a_plain_error(tmp_path, monkeypatch):
    (tmp_path / "transformer_engine.py").write_text("raise OSError('libcublas.so: undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in [name for name in sys.modules if name.startswith("transformer_engine")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(NemoLiteError, match=r"installed but does not load .*undefined symbol"):
        runtime.import_megatron()


def test_no_patch_outlasts_a_step_and_the_model_is_freed(tmp_path):
    def libraries():
        return torch.zeros, torch.cuda.current_device, torch.cuda.Stream, torch.Tensor.type

    class Look(lightning.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            self.libraries, self.weight = libraries(), weakref.ref(next(module.parameters()))

    before, look = libraries(), Look()
    train(tmp_path, "trainer.max_steps=1", callbacks=[look])
    assert before == look.libraries == libraries() and not torch.distributed.is_initialized()
    while gc.collect():
        pass
    assert look.weight() is None


def test_warming_up_changes_no_result(tmp_path):
    class AsOnAGpu(lightning.Callback):
        calls = 0

        def on_fit_start(self, trainer, module):
            module.engine.backend = dataclasses.replace(module.engine.backend, tunes_for_each_size=True)
            module.model.decoder.layers[0].register_forward_hook(
                lambda *_: setattr(self, "calls", self.calls + 1)
            )
            module.model.register_forward_hook(lambda *_: setattr(self, "calls", self.calls - 1))

    recipe = [
        "task=kto",
        "trainer.max_steps=2",
        "parallel.overlap_grad_reduce=true",
        "parallel.overlap_param_gather=true",
    ]
    train(tmp_path / "cold", *recipe)
    train(tmp_path / "warm", *recipe, callbacks=[warming := AsOnAGpu()])
    assert warming.calls > 0
    cold, warm = (
        [(line["loss"], line["grad_norm"]) for line in metric_lines(tmp_path / run)]
        for run in ("cold", "warm")
    )
    assert cold == warm


def test_running_out_of_memory_happens_before_the_first_step_and_names_the_keys(tmp_path):
    class SmallDevice(lightning.Callback):
        def on_fit_start(self, trainer, module):
            def limit(_, inputs):
                if inputs[0].numel() > 400:
                    raise torch.OutOfMemoryError

            module.model.register_forward_pre_hook(limit)

    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "short"}] * 9 + [{"text": "long " * 100}])
    with pytest.raises(NemoLiteError, match=r"Out of memory.*data\.micro_batch_tokens.*model\.recompute"):
        recipe = f"data.train={rows}", "data.shuffle=false", "data.global_batch_size=1"
        train(tmp_path / "run", *recipe, callbacks=[SmallDevice()])
    assert not (tmp_path / "run" / "metrics.jsonl").exists()
