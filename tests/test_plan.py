import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import torch
from safetensors.torch import load_file

from nemo_lite import NemoLiteError, load_config, train
from nemo_lite.bench.cases import CASES
from nemo_lite.bench.workload import SHAPES
from nemo_lite.cli import main
from nemo_lite.commands import plan
from nemo_lite.commands.plan.machine import GIB, Machine
from nemo_lite.commands.plan.ranking import Ranking
from nemo_lite.commands.plan.remedies import Search
from nemo_lite.commands.plan.run import PlannedRun
from nemo_lite.hf import source
from nemo_lite.memory.activations import Activations, MicroBatchSizes
from tests.models import FAMILIES, make_model
from tests.settings import settings_for

DOC = Path(__file__).parents[1] / "docs" / "performance.md"
# The manual's tables are the record of what was measured. A case's peak follows its MFU.
MEASURED = re.findall(
    r"^\| `([\w.-]+)` [^|]*\|(?: [^|]+ \|)? ([\d,]+) \| (?:\d+% )?\| ([\d.]+) \|", DOC.read_text(), re.M
)
RATES = {case: int(rate.replace(",", "")) for case, rate, _ in MEASURED}
PEAKS = {case: float(peak) for case, _, peak in MEASURED}
# transformers' layers have no estimate, and a plan cannot know that the reference's numbers are on disk.
NOT_ESTIMATED = {"sft-transformers", "moonlight-transformers", "phi4-mini", "dpo-cached"}


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def shown(capsys):
    def show(*overrides, gpu_memory=None):
        plan.main(load_config(list(overrides)), gpu_memory)
        return "".join(capsys.readouterr())

    return show


def planned(*overrides, gpu_memory=None):
    settings = settings_for(*overrides)
    machine = Machine.assume(settings, gpu_memory)
    return PlannedRun.prepare(settings, machine), machine


def peak_of(*overrides, gpu_memory=None):
    run, _ = planned(*overrides, gpu_memory=gpu_memory)
    return run.peak


def rate_of(run, machine):
    """Tokens a second for each GPU."""
    ranking = Ranking(run, machine)
    return ranking.speed.tokens / ranking.seconds(run) / run.layout.world_size


def model_folder(folder, **config):
    """A config and a tokenizer, with no weights."""
    shutil.copytree(source.TINY_MODEL, folder)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return f"model.path={folder}"


def rows_file(folder, rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return f"data.train={folder / 'rows.jsonl'}"


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    folder = tmp_path_factory.mktemp("8b")
    rows = [{"prompt": [5] * 1024, "completion": [6] * 3072}] * 16
    model = model_folder(folder / "model", max_position_embeddings=8192, **SHAPES["8b"])
    return model, rows_file(folder, rows), "trainer.max_steps=1"


# The report


def test_the_command_needs_no_trainer_and_writes_nothing(tmp_path):
    script = (
        "import sys; from nemo_lite.cli import main; status = main(sys.argv[1:]);"
        "assert not {'megatron', 'lightning'} & set(sys.modules); sys.exit(status)"
    )
    overrides = "task=dpo trainer.devices=4 trainer.num_nodes=2 parallel.tp=2 parallel.cp=2 precision=fp8"
    command = [sys.executable, "-c", script, "plan", *overrides.split(), "model.backend=te", "output_dir=out"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "TP  [0, 1] [2, 3] [4, 5] [6, 7]\n  CP  [0, 2] [1, 3] [4, 6] [5, 7]" in done.stdout
    assert "multiple of 64: lcm(16, 2 x CP x TP) = lcm(16, 8) = 16, and FP8" in done.stdout
    assert "prompt is computed twice" in done.stdout and "It fits" in done.stdout
    assert list(tmp_path.iterdir()) == []


def test_rows_steps_and_assumptions(shown, tmp_path):
    rows = [{"prompt": [1] * 3, "completion": [2] * size} for size in (1, 2, 3, 4, 5, 50)]
    text = shown(rows_file(tmp_path, rows), "data.max_length=20", "data.global_batch_size=2")
    assert re.search(r"train +5 +30 +15 +4 +6 +8 +8 +8\n", text)
    assert "1 of 6 rows left out for having more than 20 tokens" in text and "No row is left" not in text
    assert "9 step(s) of up to 2 rows: 3 epoch(s) of 3 step(s)" in text
    assert "Assumed: 79 GiB" in text and "Assumed: that Transformer Engine is installed" in text
    assert "up to 3 checkpoint(s)" in text


def test_the_schedule_and_the_saves_are_shown(shown):
    schedule = "optim.schedule=wsd optim.lr=1 optim.warmup_steps=2 optim.decay_steps=4 optim.min_lr_ratio=0.2"
    text = shown(*schedule.split(), "checkpoint.every_n_epochs=2")
    assert "is 0 in step 1, 1 in step 3, 1 in step 6, 0.4 in step 9." in text
    assert "saved every 6 step(s)" in text


def test_a_cpu_plan_follows_the_rules_of_a_cpu_run(shown):
    text = shown("trainer.accelerator=cpu", "trainer.devices=2")
    assert "2 CPU rank(s), in fp32, with the torch back end" in text and "Assumed" not in text
    with pytest.raises(NemoLiteError, match="needs a CUDA GPU"):
        shown("trainer.accelerator=cpu", "precision=fp8")
    with pytest.raises(NemoLiteError, match="--gpu-memory has no effect"):
        shown("trainer.accelerator=cpu", gpu_memory=8)
    with pytest.raises(NemoLiteError, match="more than the model's 2 layers"):
        shown("trainer.devices=4", "parallel.pp=4")


def test_samples_set_targets_apart_and_cannot_steer_the_terminal(shown, tmp_path):
    text = shown(rows_file(tmp_path, [{"prompt": "[red]a\x1b[2J\n", "completion": "[/b]\u202eb"}]))
    assert re.search(r"\n {9}\| '.*\[red\]a\\x1b\[2J\\n'\n  TARGET \| '\[/b\]\\u202eb<", text)
    assert "\x1b" not in text and "\u202e" not in text


@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_tokens_without_text_are_shown_as_ids(shown, tmp_path, has_tokenizer):
    model = model_folder(tmp_path / "model", vocab_size=1000)
    if not has_tokenizer:
        (tmp_path / "model" / "tokenizer.json").unlink()
    text = shown(model, rows_file(tmp_path, [{"prompt": [901, 902], "completion": [903] * 200}]))
    assert "| 901 902\n  TARGET | 903 903" in text and "903 ... 120 more tokens ... 903" in text


def test_a_hub_model_with_a_head_is_planned_without_its_weights(shown, tmp_path, monkeypatch):
    labels = {"0": "yes", "1": "no", "2": "maybe"}
    model_folder(tmp_path / "hub", architectures=["LlamaForSequenceClassification"], id2label=labels)
    asked = []

    def download(name, revision, allow_patterns, tqdm_class):
        asked.extend(allow_patterns)
        return tmp_path / "hub"

    monkeypatch.setattr("nemo_lite.hf.locate.snapshot_download", download)
    rows = rows_file(tmp_path, [{"text": "ab", "label": "no"}, {"text": "cd", "label": "yes"}])
    text = shown("task=seq_cls", "model.path=someone/classifier", rows)
    assert "maybe" in text and "Row 1, label 'no'" in text and "SCORED | 'b'" in text
    assert "config.json" in asked and not any(name.endswith(".safetensors") for name in asked)


# Memory


@pytest.mark.parametrize("case", sorted(CASES.keys() - NOT_ESTIMATED))
def test_the_estimates_are_near_the_measured_peak_and_rate(tmp_path, case):
    run, machine = planned(*CASES[case].write(tmp_path))
    assert rate_of(run, machine) == pytest.approx(RATES[case], rel=0.2)
    assert run.peak.total / GIB == pytest.approx(PEAKS[case], rel=0.05)


def test_moments_in_bf16_lower_the_peak_and_the_bound_that_rules_layouts_out_alike():
    wide, narrow = (planned(f"optim.moments={kind}")[0] for kind in ("fp32", "bf16"))
    saved = 4 * wide.prepared.model.updated_values()
    assert wide.resting_in(wide.layout) - narrow.resting_in(narrow.layout) == saved
    assert wide.peak.resting - narrow.peak.resting == pytest.approx(
        saved, rel=0.1
    )  # The vocabulary is padded.


@pytest.mark.parametrize(("heads", "ranks", "parts"), [(4, 1, 1), (4, 2, 2), (1, 2, 1)])
def test_a_reward_models_weights_are_counted_as_it_is_split(tmp_path, heads, ranks, parts):
    judge = make_model(tmp_path / "judge", head=1, num_attention_heads=heads, num_key_value_heads=heads)
    values = sum(each.numel() for each in load_file(judge / "model.safetensors").values())
    recipe = [
        "task=grpo",
        f"+rewards.judge.model={judge}",
        f"trainer.devices={ranks}",
        f"parallel.tp={ranks}",
    ]
    run, machine = planned(*recipe)
    assert run.peak.items["The reward models"] == pytest.approx(2 * values / parts, rel=0.01)
    assert Ranking(run, machine).choices({}, keeps_recompute=False)


class Counted(Exception):
    pass


class Counter(lightning.Callback):
    """Counts the bytes of the first step's tensors, and ends the run."""

    def on_train_batch_start(self, trainer, module, step, *_):
        engine, saved = module.engine, {}

        def note(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()  # held, so never reused
            return tensor

        def loss_of(outputs, _):
            for parameter in engine.gpt.parameters():
                saved.pop(parameter.untyped_storage().data_ptr(), None)
            self.saved = sum(storage.nbytes() for storage in saved.values())
            return outputs.sum()

        def note_angles(_module, _args, kwargs):  # a recomputed layer holds them in a closure
            for cos, sin in kwargs["packed_seq_params"].rotations.values():
                note(cos)
                note(sin)

        engine.gpt.register_forward_pre_hook(note_angles, with_kwargs=True)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            engine.forward_backward(step, loss_of, None)
        (self.batch,) = step.micro_batches
        self.weights = sum(parameter.nbytes for parameter in engine.gpt.parameters())
        self.optimizer = sum(
            sum(moment.nbytes for moment in shard.moments.values())
            + (0 if shard.remainder is None else shard.remainder.nbytes)
            for shard in engine.optimizer.shards()
        )
        raise Counted


@pytest.mark.parametrize(
    "overrides",
    [
        "task=sft",
        "task=sft precision=bf16 data.padding_free=false",
        "task=sft model.recompute=selective",
        "task=sft model.recompute=full",
        "task=sft model.recompute=2",
        "task=sft peft=lora peft.rank=4",
        "task=sft peft=lora peft.rank=4 peft.targets=[q_proj]",
        "task=reward",
        *(f"task=sft {family}" for family in ("qwen3_moe", "qwen2_moe", "mixtral model.recompute=selective")),
        *(f"task=sft {family}" for family in ("gemma3_text", "gemma4_moe", "gpt_oss", "deepseek_v3")),
    ],
)
def test_the_terms_are_what_the_torch_back_end_holds(tmp_path, overrides):
    family = "qwen3" if "reward" in overrides else "llama"
    config = next((FAMILIES[word] for word in overrides.split() if word in FAMILIES), {"model_type": family})
    sizes = {"head_dim": 32, "num_hidden_layers": 2 if "layer_types" in config else 3}
    sizes |= {"head_dim": 8} if "kv_lora_rank" in config else {}
    model = f"model.path={make_model(tmp_path / 'model', **config | sizes)}"
    overrides = [
        model,
        "model.random_init=true",
        "trainer.accelerator=cpu",
        *(w for w in overrides.split() if "=" in w),
    ]
    overrides += ["data.global_batch_size=6", "data.micro_batch_size=6", "data.val_fraction=0"]
    counter, config = Counter(), load_config([*overrides, "logger=none", f"output_dir={tmp_path / 'run'}"])
    with pytest.raises(Counted):
        train(config, [counter])

    run, _ = planned(*overrides)
    load = MicroBatchSizes.of(counter.batch, run.prepared.task.has_head)
    kept = Activations(run.prepared.model, run.prepared.settings, run.runtime, run.layout, load).kept(stage=0)
    assert kept == pytest.approx(counter.saved, rel=0.03)
    items = run.peak.items
    assert (items["Weights"], items["Optimizer state"]) == (counter.weights, counter.optimizer)


def test_each_axis_splits_what_it_should(llama_8b):
    def items(*overrides):
        return peak_of(*llama_8b, "data.micro_batch_tokens=4096", *overrides).items

    alone, names = items(), ("Weights", "Gradients, in fp32", "Optimizer state", "Activations")
    assert [alone[name] for name in names[:3]] == [8_030_261_248 * size for size in (2, 4, 10)]
    for axis, shares in {"dp": "1121", "cp": "1122", "gtp": "2221", "tp": "2222"}.items():
        split = items("trainer.devices=2", *[f"parallel.{axis}=2"] * (axis != "dp"))
        if axis == "cp":  # A rank's first and last quarter of a row see 1,024 and 4,096 gathered keys.
            split["Activations"] -= (1024 + 4096 - 2048) * 32 * 2 * 1024 * 2
        assert [alone[name] / split[name] for name in names] == pytest.approx([*map(int, shares)], rel=0.02)
    # The first of four stages holds a quarter of the layers, for four micro-batches.
    piped = items("trainer.devices=4", "parallel.pp=4")
    assert piped["Activations of 4 micro-batches"] == pytest.approx(alone["Activations"], rel=0.02)


def test_an_interleaved_pipeline_waits_less_and_holds_more(llama_8b, shown):
    piped = (
        *llama_8b,
        "trainer.devices=4",
        "parallel.pp=4",
        "data.micro_batch_tokens=4096",
        "data.global_batch_size=8",
    )
    # Of 8 micro-batches, a stage waits for the time of 3, or with two chunks for that of 1.5.
    assert "waits for the others in 27%" in shown(*piped)
    assert "waits for the others in 16%" in shown(*piped, "parallel.vpp=2", gpu_memory=141)
    # The first stage holds 11 halves of a micro-batch, in place of 4 whole ones.
    plain, interleaved = (peak_of(*piped, f"parallel.vpp={chunks}").items for chunks in (1, 2))
    ratio = interleaved["Activations of 6 micro-batches"] / plain["Activations of 4 micro-batches"]
    assert ratio == pytest.approx(11 / 8, rel=0.01)
    with pytest.raises(NemoLiteError, match=r"needs parallel.pp"):
        shown("parallel.vpp=2")
    with pytest.raises(NemoLiteError, match=r"parallel.vpp may be at most 8"):
        shown(*piped, "parallel.vpp=9")


def test_deepseek_v3_gets_a_layout_on_256_gpus(tmp_path):
    sizes = {"hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61, "vocab_size": 129280}
    model = model_folder(tmp_path / "model", model_type="deepseek_v3", num_attention_heads=128, **sizes)
    rows = rows_file(tmp_path, [{"prompt": [5], "completion": [6] * 511}] * 4)
    run, machine = planned(model, rows, "trainer.devices=8", "trainer.num_nodes=32")
    assert sum(row.size for row in run.prepared.model.table.values()) == 671_026_419_200
    search = Search(run, machine)
    remedy = next(search._fitting("", search._layouts([(8, 32)])))
    assert {"parallel.pp=4", "parallel.ep=64"} <= set(remedy.overrides) and machine.holds(remedy.total)


@pytest.mark.parametrize(
    ("overrides", "gpu_memory", "kinds"),
    [
        (
            "trainer.devices=8 data.micro_batch_tokens=8192",
            79,
            ["In this", "In another", "On more", "With LoRA,", "With QLoRA,"],
        ),
        ("trainer.devices=1 data.micro_batch_size=4", 24, ["On more", "With LoRA,", "With QLoRA,"]),
        ("trainer.devices=2 peft=lora", 16, ["In another", "On more", "With QLoRA,"]),
        ("trainer.devices=2 parallel.gtp=2", 24, ["On more", "With LoRA,", "With QLoRA,"]),
    ],
)
def test_each_remedy_is_a_valid_recipe_that_fits(llama_8b, overrides, gpu_memory, kinds):
    run, machine = planned(*llama_8b, *overrides.split(), gpu_memory=gpu_memory)
    assert not machine.holds(run.peak.total)
    remedies = Search(run, machine).remedies()
    assert [" ".join(remedy.kind.split()[:2]) for remedy in remedies] == kinds
    for remedy in remedies:
        followed = peak_of(*llama_8b, *overrides.split(), *remedy.overrides, gpu_memory=gpu_memory)
        assert followed.total == remedy.total
        assert machine.holds(remedy.total)


def test_a_job_that_does_not_fit_is_an_error_after_its_remedies(llama_8b, capsys):
    assert main(["plan", *llama_8b, "trainer.devices=8", "data.micro_batch_tokens=8192"]) == 1
    text = capsys.readouterr().out
    assert "It does NOT fit" in text and re.search(r"In another layout .*\n  parallel.*=none\n", text)
    assert main(["plan", *llama_8b, "--gpu-memory=0.1"]) == 1
    assert "No layout or setting fits on up to 64 such GPUs" in capsys.readouterr().out
    assert main(["plan", "model.backend=transformers", "--gpu-memory=0.001"]) == 1


def test_fitting_covers_the_longest_row_that_the_run_accepts(llama_8b, capsys):
    model, real_rows, _ = llama_8b
    recipe = [model, "peft=lora", "data.micro_batch_tokens=2048"]
    assert main(["plan", *recipe, "--gpu-memory=30"]) == 0
    assert main(["plan", *recipe, "data.max_length=4096", "--gpu-memory=30"]) == 1
    assert re.search(r"In this layout .*\n  model.recompute=", capsys.readouterr().out)
    stand_in, _ = planned(*recipe, "data.max_length=4096")
    assert stand_in.fullest.peak.total == pytest.approx(peak_of(*recipe, real_rows).total, rel=0.02)


@pytest.mark.parametrize(
    ("gpu_memory", "budgets"), [(141, [24576]), (79, [18432]), (48, range(2049, 8192)), (8, [2048])]
)
def test_the_default_micro_batch_is_as_large_as_pays_and_fits(tmp_path, gpu_memory, budgets):
    run, _ = planned(*CASES["qwen3"].write(tmp_path), gpu_memory=gpu_memory)
    assert run.packing.token_budget in budgets


def test_a_width_that_fp8_cannot_multiply_is_refused(tmp_path):
    model = model_folder(tmp_path / "model", intermediate_size=48)
    planned(model, "precision=fp8")
    with pytest.raises(NemoLiteError, match=r"multiples of 16.* parallel.tp=2, .* is 64 x 24"):
        planned(model, "precision=fp8", "trainer.devices=2", "parallel.tp=2")


def test_fp32_is_planned_with_the_back_end_that_trains_it():
    assert [planned(f"precision={name}")[1].runtime.backend for name in ("fp32", "bf16")] == ["torch", "te"]
    with pytest.raises(NemoLiteError, match="multiplies fp32 as TF32"):
        planned("precision=fp32", "model.backend=te")


def test_a_least_length_above_the_runs_length_is_refused():
    assert planned("+trainer.min_steps=9", "+trainer.min_epochs=3")[0].steps == 9
    for override in ("+trainer.min_steps=10", "+trainer.min_epochs=4"):
        with pytest.raises(NemoLiteError, match="more than this run's 9 steps"):
            _ = planned(override, "trainer.accelerator=cpu")[0].steps
