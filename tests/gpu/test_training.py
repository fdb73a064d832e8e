"""Whole runs on the GPU, through `nemo_lite.train`."""

import gc
import os
import statistics
import subprocess
import sys
from pydoc_data.topics import topics

import lightning
import pytest
import torch
from safetensors.torch import load_file

from tests.backends.interpreter import kernels, torch_layers
from tests.gpu.test_layouts import GPT_OSS, MODEL
from tests.models import make_model, metric_lines, train, write_rows
from tests.parallel.test_custom_training import assert_custom_equals_native
from tests.parity import GradientRecorder
from tests.rows import HEADS, TASKS, make_rows
from tests.run import runs

pytestmark = pytest.mark.gpu
ON_GPU = ("trainer.accelerator=gpu", "checkpoint.keep_last=0")


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("task", TASKS)
def test_transformer_engine_agrees_with_the_torch_back_end(task, packed, tmp_path):
    model = make_model(tmp_path / "model", HEADS.get(task), **MODEL)
    rows = write_rows(tmp_path / "rows.jsonl", make_rows(task, count=9, longest=60))
    recipe = [f"task={task}", f"model.path={model}", f"data.train={rows}", f"data.padding_free={packed}"]
    recorders, losses = {"te": GradientRecorder(), "torch": GradientRecorder()}, {}
    for backend, recorder in recorders.items():
        overrides = [*ON_GPU, *recipe, f"model.backend={backend}", "trainer.max_steps=1"]
        losses[backend] = train(tmp_path / backend, *overrides, callbacks=[recorder]).metrics["loss"]
    assert losses["te"] == pytest.approx(losses["torch"], rel=1e-2)
    for name, expected in recorders["torch"].gradients.items():
        assert (recorders["te"].gradients[name] - expected).norm() < 5e-2 * expected.norm(), name


def test_the_adam_kernel_ends_at_the_weights_of_torchs(tmp_path, monkeypatch):
    model = make_model(tmp_path / "model", **MODEL)
    recipe = [f"model.path={model}", "optim.lr=3e-2", "optim.eps=1e-3", "trainer.max_steps=3"]
    ends = []
    for name, update in {"torch": torch_layers.adam, "kernel": kernels.adam.update}.items():
        monkeypatch.setattr(kernels.adam, "update", update)
        ends.append(train(tmp_path / name, *ON_GPU, *recipe).hf_dir)
    first, expected, found = (load_file(folder / "model.safetensors") for folder in (model, *ends))
    error, moved = (
        sum((other[name].float() - weight).square().sum() for name, weight in expected.items()).sqrt()
        for other in (found, first)
    )
    assert error < 5e-2 * moved


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_offloaded_state_takes_no_gpu_memory_and_gives_the_same_bits(tmp_path, precision):
    def note(module):
        shards = module.engine.optimizer.shards()
        places.append({each.is_cuda for shard in shards for each in shard.moments.values()})

    model, places = make_model(tmp_path / "model", **MODEL), []
    recipe = [f"model.path={model}", f"precision={precision}", "trainer.accelerator=gpu", "trainer.devices=1"]
    recipe += ["trainer.max_steps=4", "+trainer.deterministic=true"]
    try:
        runs.train(tmp_path / "plain", *recipe, callbacks=[runs.At(4, note)])
        runs.preempt(tmp_path / "run", 2, *recipe, "optim.offload=true")
        runs.train(
            tmp_path / "run", *recipe, "optim.offload=true", "resume=auto", callbacks=[runs.At(4, note)]
        )
    finally:
        torch.use_deterministic_algorithms(False)
    assert places == [{True}, {False}]
    runs.assert_same_run(tmp_path / "run", tmp_path / "plain")


def test_200_fp8_steps_end_within_two_percent_of_bf16(tmp_path):
    text = " ".join(" ".join(topics.values()).split())  # Python's language reference
    rows = write_rows(
        tmp_path / "rows.jsonl", [{"text": text[at : at + 250]} for at in range(0, 400_000, 250)]
    )
    model = make_model(tmp_path / "model", **MODEL)
    final = {}
    for precision in ("bf16", "fp8"):
        recipe = [f"model.path={model}", f"data.train={rows}", "optim.lr=1e-3", "optim.warmup_steps=20"]
        train(tmp_path / precision, *ON_GPU, *recipe, f"precision={precision}", "trainer.max_steps=200")
        losses = [line["loss"] for line in metric_lines(tmp_path / precision)]
        final[precision] = statistics.mean(losses[-10:])
        assert final[precision] < losses[0] / 2
    print(f"MEASURED {final}")
    assert final["fp8"] == pytest.approx(final["bf16"], rel=0.02)


def test_the_custom_all_reduce_trains_as_the_native_one(tmp_path):
    assert_custom_equals_native(
        tmp_path, "trainer.accelerator=gpu trainer.devices=[0,0]", MODEL, tolerance=2e-3
    )


def test_cpu_ranks_train_beside_a_gpu_and_transformer_engine(tmp_path):
    one, two = (train(tmp_path / ranks, "trainer.max_steps=2", f"trainer.devices={ranks}") for ranks in "12")
    assert two.metrics["loss"] == pytest.approx(one.metrics["loss"], rel=1e-5)


def test_a_finished_run_gives_its_memory_back(tmp_path):
    model = make_model(tmp_path / "model", **MODEL | {"vocab_size": 65536})
    held = []
    for run in "ab":
        train(tmp_path / run, *ON_GPU, f"model.path={model}", "trainer.max_steps=1")
        while gc.collect():
            pass
        held.append(torch.cuda.memory_allocated())
    assert held[1] - held[0] < 2**20


def test_a_deterministic_run_attends_to_long_rows_and_repeats_its_gradients(tmp_path):
    model = make_model(tmp_path / "model", **MODEL | {"max_position_embeddings": 16384})
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": [7, 8, 9] * 2000, "completion": [5, 6] * 3000}])
    recipe = [
        *ON_GPU,
        f"model.path={model}",
        f"data.train={rows}",
        "trainer.max_steps=1",
        "+trainer.deterministic=true",
    ]
    first, second = GradientRecorder(), GradientRecorder()
    try:
        train(tmp_path / "first", *recipe, callbacks=[first])
        train(tmp_path / "second", *recipe, callbacks=[second])
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(first.gradients, second.gradients, rtol=0, atol=0)


def test_nf4_is_the_same_on_the_gpu_and_is_bitsandbytes_own():
    from bitsandbytes import functional

    from nemo_lite.hf import nf4

    weight = torch.randn(512, 1024, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert torch.equal(nf4.round_trip(weight.cuda()).cpu(), nf4.round_trip(weight))
    packed, state = functional.quantize_4bit(weight.cuda(), blocksize=64, quant_type="nf4")
    ours, scales = nf4.quantize(weight.cuda())
    assert torch.equal(scales, state.absmax) and (ours != packed.flatten()).float().mean() < 1e-5


def test_the_default_micro_batch_shrinks_after_the_trial_runs_out_of_memory(tmp_path, capsys):
    class SmallDevice(lightning.Callback):
        def on_fit_start(self, trainer, module):
            def limit(_, inputs):
                if inputs[0].numel() > 4096:
                    torch.empty(2**40, device="cuda")

            module.model.register_forward_pre_hook(limit)

    model = make_model(tmp_path / "model", **MODEL)
    rows = write_rows(tmp_path / "rows.jsonl", make_rows("sft", count=200, longest=60))
    recipe = [
        *ON_GPU,
        f"model.path={model}",
        f"data.train={rows}",
        "data.global_batch_size=200",
        "trainer.max_steps=2",
    ]
    whole, shrunk = (
        train(tmp_path / "whole", *recipe),
        train(tmp_path / "shrunk", *recipe, callbacks=[SmallDevice()]),
    )
    assert "shrink to 4,096 tokens" in capsys.readouterr().err
    assert shrunk.metrics["loss"] == pytest.approx(whole.metrics["loss"], rel=2e-3)


def test_an_export_from_the_gpu_is_that_of_the_checkpoint_on_a_cpu(tmp_path):
    model = make_model(tmp_path / "model", **MODEL | GPT_OSS)
    recipe = [
        f"model.path={model}",
        "peft=lora",
        "model.quantize=nf4",
        "optim.lr=1e-2",
        "trainer.max_steps=2",
    ]
    result = train(tmp_path / "run", "trainer.accelerator=gpu", "trainer.devices=1", *recipe)
    command = [sys.executable, "-c", "import sys, nemo_lite.cli; sys.exit(nemo_lite.cli.main(sys.argv[1:]))"]
    command += ["export", tmp_path / "run", tmp_path / "on_cpu"]
    subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
    ours, expected = (load_file(each / "model.safetensors") for each in (result.hf_dir, tmp_path / "on_cpu"))
    torch.testing.assert_close(ours, expected)
