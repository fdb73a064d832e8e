"""A LoRA folder as `model.path`, and the adapters of mixtures of experts, against PEFT."""

import io
import json
import math
import shutil

import peft
import pytest
import torch
import transformers
from omegaconf import OmegaConf

from nemo_lite import NemoLiteError, cli
from nemo_lite.hf.export import merged_tensors
from nemo_lite.hf.language_model import load_language_model
from nemo_lite.hf.source import ModelSource
from nemo_lite.training.prepared_run import PreparedRun
from tests.data.tokens.helpers import DAY
from tests.models import FAMILIES, make_model, metric_lines, train, write_rows
from tests.run import runs
from tests.settings import settings_for

IDS = torch.arange(5, 35)[None]
FAST = "optim.lr=1e-2", "optim.schedule=constant"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def with_peft(base, adapter):
    return peft.PeftModel.from_pretrained(load(base), adapter)


def assert_same_logits(first, second):
    torch.testing.assert_close(first(IDS).logits, second(IDS).logits, atol=1e-4, rtol=1e-4)


def loss_of(model):
    return pytest.approx(model(IDS, labels=IDS).loss.item(), rel=1e-5)


def train_on_ids(folder, model, *overrides, steps=1):
    ids = IDS[0].tolist()
    rows = write_rows(folder.with_suffix(".jsonl"), [{"prompt": ids[:1], "completion": ids[1:]}])
    return train(
        folder, f"model.path={model}", f"data.train={rows}", f"trainer.max_steps={steps}", *FAST, *overrides
    )


def first_loss(folder, model, *overrides):
    return train_on_ids(folder, model, "checkpoint.keep_last=0", *overrides).metrics["loss"]


def source_of(folder):
    return ModelSource.open(settings_for(f"model.path={folder}").model)


def as_a_run_continues(adapter):
    """The base's weights, each plus the update of the factors that a LoRA run would start from."""
    run = PreparedRun.prepare(settings_for(f"model.path={adapter}", "peft=lora"), DAY)
    tensors, lora = {name: run.weights.read(name) for name in run.model.base}, run.settings.peft
    for row in run.model.adapted:
        a, b = (run.weights.read(factor.name) for factor in run.model.factors(row))
        update = lora.alpha / lora.rank * b @ a
        tensors[row.name] = tensors[row.name] + (update.mT if row.is_transposed else update)
    return tensors


def pefts_adapter(folder, base, **options):
    torch.manual_seed(0)
    base = base if isinstance(base, torch.nn.Module) else load(base)
    model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | options))
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, model.parameters()):
            parameter.add_(0.05 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return model.eval()


def stacked(folder):
    """The same model in the spelling of transformers' own modules."""
    model = load(folder)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, save_original_format=False)
    return folder


MOE_CASES = [
    ("qwen3_moe", False, "peft.targets=[all-linear,router]"),
    ("qwen3_moe", False, "peft.targets=[up_proj]"),
    ("qwen2_moe", False, "peft.modules_to_save=[router]"),
    ("qwen2_moe", True, "peft.targets=[all-linear,router]"),
    ("mixtral", False, "peft.targets=[all-linear,router]"),
    ("mixtral", True, "peft.targets=[gate_up_proj] peft.modules_to_save=[router]"),
    ("granitemoe", False, "peft.targets=[all-linear,router]"),
    ("glm4_moe", False, "peft.modules_to_save=[router]"),
    ("qwen3_5_moe_text", False, "peft.targets=[up_proj,down_proj,router]"),
]


@pytest.mark.parametrize(("family", "is_stacked", "overrides"), MOE_CASES)
def test_an_adapter_of_experts_loads_in_peft_and_in_us(tmp_path, family, is_stacked, overrides):
    base = make_model(tmp_path / "base", **FAMILIES[family])
    base = stacked(base) if is_stacked else base
    lora = "peft=lora", "peft.rank=2", "checkpoint.keep_last=0", *overrides.split()
    hf = train_on_ids(tmp_path / "first", base, *lora, steps=2).hf_dir
    theirs, exported = with_peft(base, hf / "adapter"), runs.weights(hf)
    assert_same_logits(theirs, load(hf))
    with theirs.disable_adapter():
        loss_of_base = loss_of(theirs)
    assert first_loss(tmp_path / "ours", hf / "adapter", "peft=lora") == loss_of(theirs) != loss_of_base
    assert json.loads((tmp_path / "ours/adapter/adapter_config.json").read_text())["r"] == 2
    assert exported.keys() == runs.weights(base).keys()

    theirs.save_pretrained(tmp_path / "resaved")  # PEFT stacks the experts' factors.
    torch.testing.assert_close(as_a_run_continues(tmp_path / "resaved"), exported)
    torch.testing.assert_close(dict(merged_tensors(source_of(tmp_path / "resaved"), torch.float32)), exported)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "modules_to_save": ["lm_head", "embed_tokens"]},
        {
            "use_rslora": True,
            "rank_pattern": {"v_proj": 2},
            "alpha_pattern": {"q_proj": 20},
            "layers_to_transform": [1],
        },
    ],
)
def test_pefts_adapter_is_merged_or_goes_on(tmp_path, options):
    base = make_model(tmp_path / "base", tie_word_embeddings=False)
    theirs = pefts_adapter(tmp_path / "adapter", base, **options)
    source = source_of(tmp_path / "adapter")
    assert_same_logits(load_language_model(source, torch.float32, [torch.device("cpu")]), theirs)
    merged = train_on_ids(
        tmp_path / "merged", tmp_path / "adapter", "model.freeze=[*.v_proj.*]", "optim.lr=0"
    )
    assert merged.metrics["loss"] == loss_of(theirs) and not (merged.hf_dir / "adapter").exists()
    assert_same_logits(load(merged.hf_dir), theirs)

    for name, overrides, rank in [
        ("same", [], 4),
        ("wider", ["peft.rank=8", "peft.alpha=3", "peft.targets=[all-linear]"], 8),
    ]:
        run = train_on_ids(tmp_path / name, tmp_path / "adapter", "peft=lora", *overrides)
        config = peft.PeftConfig.from_pretrained(run.hf_dir / "adapter")
        assert run.metrics["loss"] == loss_of(theirs) != loss_of(load(run.hf_dir))
        assert (config.r, config.base_model_name_or_path) == (rank, str(base))
        assert_same_logits(with_peft(base, run.hf_dir / "adapter"), load(run.hf_dir))


def test_lora_sft_and_then_lora_dpo_give_one_adapter_on_the_stock_base(tmp_path):
    base = make_model(tmp_path / "base")
    lora = "peft=lora", "trainer.max_steps=3"
    sft = runs.train(
        tmp_path / "sft", f"model.path={base}", *lora, "peft.rank=4", "peft.targets=[q_proj,up_proj]"
    )
    overrides = f"model.path={sft.output_dir / 'adapter'}", *lora
    whole = runs.train(tmp_path / "whole", *overrides, task="dpo")
    assert metric_lines(whole.output_dir)[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert_same_logits(with_peft(base, whole.hf_dir / "adapter"), load(whole.hf_dir))
    config = peft.PeftConfig.from_pretrained(whole.hf_dir / "adapter")
    assert (config.r, config.target_modules) == (4, {"q_proj", "up_proj"})
    assert OmegaConf.load(whole.output_dir / "config.yaml").peft.rank == 4
    assert "trained from an earlier adapter of" in (whole.hf_dir / "README.md").read_text()
    runs.preempt(tmp_path / "run", 1, *overrides, "trainer.devices=2", "parallel.tp=2", task="dpo")
    runs.train(tmp_path / "run", "resume=auto", *overrides, task="dpo")
    runs.assert_same_run(tmp_path / "run", whole.output_dir, 1e-5)


def test_a_classifiers_adapter_keeps_its_labels_when_it_is_moved(tmp_path):
    rows = write_rows(
        tmp_path / "rows.jsonl",
        [{"text": word, "label": word[0] if word < "c" else "z"} for word in runs.WORDS],
    )
    overrides = "task=seq_cls", f"data.train={rows}", "peft=lora", "trainer.max_steps=2", *FAST
    hf = train(tmp_path / "run", f"model.path={make_model(tmp_path / 'base')}", *overrides).hf_dir
    (hf / "adapter").rename(tmp_path / "moved")
    assert cli.main(["export", str(tmp_path / "moved"), str(tmp_path / "merged")]) == 0
    torch.testing.assert_close(runs.weights(tmp_path / "merged"), runs.weights(hf))
    card = (tmp_path / "merged/README.md").read_text()
    assert "| `accuracy` |" in card and "text-classification" in card and str(tmp_path) not in card
    assert "vLLM refuses" in (tmp_path / "moved/README.md").read_text()
    assert json.loads((tmp_path / "merged/config.json").read_text()) == json.loads(
        (hf / "config.json").read_text()
    )


@pytest.mark.parametrize(
    ("options", "override", "message"),
    [
        ({"use_dora": True}, "seed=1", "uses DoRA"),
        ({"init_lora_weights": "pissa"}, "seed=1", "init_lora_weights=pissa"),
        ({"target_modules": ["embed_tokens"]}, "peft=lora", "embed_tokens.weight, which peft=lora cannot"),
        (
            {"modules_to_save": ["lm_head"]},
            "peft=lora peft.modules_to_save=[]",
            "trains lm_head.weight whole",
        ),
        ({"modules_to_save": ["model.norm"]}, "peft=lora", "trains model.norm.weight whole"),
        ({}, "peft=lora peft.rank=2", "peft.rank=2 is below the rank"),
        ({}, "peft=lora peft.targets=[q_proj]", "v_proj.weight, and peft.targets does not"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(tmp_path, options, override, message):
    pefts_adapter(tmp_path / "adapter", make_model(tmp_path / "base", tie_word_embeddings=True), **options)
    with pytest.raises(NemoLiteError, match=message):
        train_on_ids(tmp_path / "run", tmp_path / "adapter", *override.split())


def test_another_reference_model_gives_its_log_probabilities(tmp_path):
    policy, reference = make_model(tmp_path / "policy"), make_model(tmp_path / "reference", seed=1)
    pair = {"prompt": [5, 6], "chosen": [7, 8, 9], "rejected": [10, 11]}
    overrides = (
        "task=dpo",
        f"data.train={write_rows(tmp_path / 'rows.jsonl', [pair])}",
        f"model.path={policy}",
    )

    def margin(folder):
        def log_probability(answer):
            ids = torch.tensor([pair["prompt"] + answer])
            return load(folder)(ids).logits[0, 1:-1].log_softmax(-1).gather(1, ids[0, 2:, None]).sum()

        return log_probability(pair["chosen"]) - log_probability(pair["rejected"])

    expected = -torch.nn.functional.logsigmoid(0.1 * (margin(policy) - margin(reference))).item()
    for name, extra in {"run": [], "lora": ["peft=lora", f"cache_dir={tmp_path}"]}.items():
        run = train(
            tmp_path / name, *overrides, f"model.reference={reference}", "trainer.max_steps=1", *extra
        )
        assert run.metrics["loss"] == pytest.approx(expected, rel=1e-5) != math.log(2)
    other = make_model(tmp_path / "other", num_hidden_layers=3)
    on_other_layers = make_model(tmp_path / "olmo", model_type="olmo2")
    for folder, extra, message in [
        ("run", ["resume=auto"], r"model.reference \(another reference model\)"),
        ("new", [f"model.reference={other}"], "model.reference: .* differs in layers"),
        ("new", [f"model.reference={on_other_layers}"], "model.reference: .* differs in model_type"),
        ("new", [f"model.reference={reference}", "loss=simpo"], "needs no reference model"),
    ]:
        with pytest.raises(NemoLiteError, match=message):
            train(tmp_path / folder, *overrides, *extra)


def rounded_by_bitsandbytes(folder):
    """transformers' model, with the values that NF4 holds in the blocks' projections."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    model = load(folder)
    for name, parameter in model.named_parameters():
        if "_proj" in name:
            codes, state = quantize_4bit(parameter.data.flatten(0, -2), blocksize=64, quant_type="nf4")
            parameter.data = dequantize_4bit(codes, state).view_as(parameter)
    return model


def test_a_quantized_run_exports_the_model_that_it_validated_and_its_adapter_gets_that_base(tmp_path):
    base = make_model(tmp_path / "base", **FAMILIES["qwen3_moe"] | {"moe_intermediate_size": 64})
    qlora = "peft=lora", "model.quantize=nf4", "peft.targets=[q_proj,gate_proj,up_proj,down_proj]"
    first = train_on_ids(tmp_path / "first", base, *qlora, f"data.val={tmp_path / 'first.jsonl'}")
    exported, adapter = load(first.hf_dir), first.output_dir / "adapter"
    assert first.metrics["val_loss"] == loss_of(exported) != loss_of(with_peft(base, adapter))
    assert_same_logits(exported, peft.PeftModel.from_pretrained(rounded_by_bitsandbytes(base), adapter))

    for kind in "lora", "none":
        assert first_loss(tmp_path / kind, adapter, f"peft={kind}") == loss_of(exported)
    notes = json.loads((tmp_path / "lora/adapter/nemo_lite_adapter.json").read_text())
    assert notes["quantize"] == "nf4"
    for name, path in {"merged": adapter, "again": first.output_dir}.items():
        assert cli.main(["export", str(path), str(tmp_path / name)]) == 0
        torch.testing.assert_close(runs.weights(tmp_path / name), runs.weights(first.hf_dir))
    with pytest.raises(NemoLiteError, match=r"model.quantize \(nf4 before, None now\)"):
        train_on_ids(tmp_path / "first", base, *qlora, "resume=auto", "model.quantize=null")


def test_a_quantized_reference_has_its_own_cache_entry_and_leaves_the_policy_as_it_was(tmp_path):
    base = make_model(tmp_path / "base")
    common = "peft=lora", "trainer.max_steps=1", f"cache_dir={tmp_path}"

    def run(name, *overrides):
        return runs.train(tmp_path / name, f"model.path={base}", *common, *overrides, task="dpo").metrics

    assert run("plain")["loss"] == pytest.approx(math.log(2), abs=1e-6)
    quantized = run("nf4", "model.quantize=nf4")
    assert quantized["loss"] == pytest.approx(math.log(2), abs=1e-6)
    other = run("other", "model.quantize=nf4", f"model.reference={make_model(tmp_path / 'another', seed=1)}")
    assert other["log_prob_chosen"] == quantized["log_prob_chosen"] and other["loss"] != quantized["loss"]
    adapter = tmp_path / "nf4/adapter"
    same = run(
        "same", f"model.path={adapter}", f"model.reference={adapter}", f"cache_dir={tmp_path / 'empty'}"
    )
    assert same["loss"] == pytest.approx(math.log(2), abs=1e-6)


def test_evaluate_predict_and_chat_take_an_adapter(tmp_path, monkeypatch, capsys):
    base, rows = make_model(tmp_path / "base"), runs.validated().replace(".val=", ".test=")
    run = runs.train(tmp_path / "run", f"model.path={base}", "peft=lora", "trainer.max_steps=2", rows, *FAST)
    results = []
    for name, model in {"adapter": run.output_dir / "adapter", "merged": run.hf_dir, "base": base}.items():
        short = "trainer.accelerator=cpu", "generate.max_new_tokens=6"
        assert (
            cli.main(["predict", f"model.path={model}", rows, *short, f"output_dir={tmp_path / 'of' / name}"])
            == 0
        )
        monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
        capsys.readouterr()
        assert cli.main(["chat", str(model), *short]) == 0
        results.append(((tmp_path / "of" / name / "predictions.jsonl").read_text(), capsys.readouterr().out))
    assert results[0] == results[1] and all(map(str.__ne__, results[1], results[2]))
    adapter = f"model.path={run.output_dir / 'adapter'}", rows, "trainer.accelerator=cpu"
    assert cli.main(["predict", *adapter, short[1], f"output_dir={tmp_path / 'of/base'}", "resume=auto"]) == 1
    assert "with another model.path" in " ".join(capsys.readouterr().err.split())
    assert cli.main(["evaluate", *adapter, f"output_dir={tmp_path / 'scores'}"]) == 0
    (line,) = metric_lines(tmp_path / "scores", "test_loss")
    assert line["test_loss"] == pytest.approx(run.metrics["test_loss"], rel=1e-5)


def test_an_adapter_and_its_base_may_be_on_the_hub(tmp_path, monkeypatch):
    theirs = pefts_adapter(tmp_path / "hub/adapter", make_model(tmp_path / "hub/base"))
    path = tmp_path / "hub/adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": "someone/base"}))

    def download(name, revision, allow_patterns, tqdm_class):
        repository = tmp_path / "hub" / name.removeprefix("someone/")
        snapshot = tmp_path / "snapshots" / f"commit-of-{repository.name}"
        assert revision in (None, snapshot.name)
        snapshot.mkdir(parents=True, exist_ok=True)
        for file in (file for pattern in allow_patterns for file in repository.glob(pattern)):
            shutil.copy(file, snapshot)
        return snapshot

    monkeypatch.setattr("nemo_lite.hf.locate.snapshot_download", download)
    for name, override in {"lora": "peft=lora", "merged": "model.freeze=[*.q_proj.*]"}.items():
        assert first_loss(tmp_path / name, "someone/adapter", override) == loss_of(theirs)
    config = peft.PeftConfig.from_pretrained(tmp_path / "lora/adapter")
    assert (config.base_model_name_or_path, config.revision) == ("someone/base", "commit-of-base")
    assert "base_model: someone/base" in (tmp_path / "lora/hf/README.md").read_text()
