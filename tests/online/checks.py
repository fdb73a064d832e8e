"""Run two real steps of many recipes in one set of ranks, and keep all that the second one saw and did."""

import math
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path

import lightning
import pytest
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

import nemo_lite
from nemo_lite.config.parse import parse
from nemo_lite.launch.hardware import Hardware
from nemo_lite.launch.ranks import run_on_ranks
from nemo_lite.parallel.collectives import gather_objects
from tests.models import make_model, write_rows
from tests.settings import config_for

END_TOKENS = [258, *range(200, 226)]  # With so many, a random model ends about half of its replies.
WORDS = ["ant", "bee and wasp", "camel", "a dog in the fog", "eagle", "fox", "giraffe", "hen"]
ROWS = [{"prompt": f"{word}:", "completion": word[::-1], "is_tied": word == "fox"} for word in WORDS]


def reward(completion_ids, is_tied, **_):
    """One group ties, and some completions have no score."""
    pairs = zip(completion_ids, is_tied, strict=True)
    return [0.1 if tied else None if ids[0] % 9 == 0 else sum(ids) % 7 / 3 for ids, tied in pairs]


def noise(tokens):
    """It stands for a sampler in bf16, and is large enough to reach the correction's cap."""
    return [math.sin(token) for token in tokens]


@dataclass
class Record(lightning.Callback):
    folder: Path
    boxes: list = field(default_factory=list)  # Every rank's gradients.

    def on_train_start(self, trainer, module):
        if module.prepared.settings.task.name != "grpo":
            return
        live = module.online.sampler.generator

        def with_noise(reply):
            noisy = [sum(pair) for pair in zip(reply.log_probs, noise(reply.tokens), strict=True)]
            end = reply.end and (reply.end[0], reply.end[1] + noise(reply.end[:1])[0])
            return replace(reply, log_probs=noisy, end=end)

        @contextmanager
        def generator():
            with live() as own:
                yield lambda *call: ({n: with_noise(each[n]) for n in each} for each in own(*call))

        module.online.sampler.generator = generator

    def on_train_batch_start(self, trainer, module, *_):
        from nemo_lite.training.state import gather_weights

        module.export_hf(self.folder / f"before-{trainer.global_step + 1}")
        weights, model = dict(gather_weights(module.engine)), module.prepared.model
        self.factors = {row.name: [each.name for each in model.factors(row)] for row in model.adapted}
        self.weights, self.scale = weights, model.peft.alpha / model.peft.rank

    def on_before_optimizer_step(self, trainer, module, _):
        from nemo_lite.training.state import boxes

        ours = boxes(module.engine, lambda shard: {"": shard.grad}, each_once=False)
        self.boxes = [box for each in gather_objects(ours, module.engine.groups.control) for box in each]

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.metrics, self.lines = dict(outputs["metrics"]), module.rollouts
        self.examples = [module.prepared.data.train[row] for row in module.prepared.order.batch(1).tolist()]
        if module.prepared.settings.task.generates:
            self.examples = module.online.pending[trainer.global_step - 1].examples

    def model(self, step, dtype=torch.float32):
        options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": dtype}
        return transformers.AutoModelForCausalLM.from_pretrained(self.folder / f"before-{step}", **options)

    def assert_gradients(self, model, tolerance=1e-5):
        """`model` has the expected ones. Those of LoRA's factors follow from their merged weight's."""
        grads = {name: each.grad.float() for name, each in model.named_parameters(remove_duplicate=False)}
        grads |= revert_weight_conversion(model, dict(grads))
        for name, (a, b) in self.factors.items():
            grads[a], grads[b] = (
                self.scale * self.weights[b].T @ grads[name],
                self.scale * grads[name] @ self.weights[a].T,
            )
        assert {box.key for box in self.boxes} == self.weights.keys()
        for box in self.boxes:
            error = (box.values - box.within(grads[box.key])).norm() / grads[box.key].norm()
            assert error < tolerance, (box.key, error)


def recipe(folder, overrides, **model):
    path = make_model(folder / "model", eos_token_id=END_TOKENS, **model)
    given = [
        f"model.path={path}",
        f"data.train={write_rows(folder / 'rows.jsonl', ROWS)}",
        "output_dir=unused",
    ]
    given += ["data.shuffle=false", "data.global_batch_size=4", "data.micro_batch_tokens=48"]
    return config_for("trainer.accelerator=cpu", "optim.lr=4e-3", "optim.eps=1e-4", *given, *overrides)


def run_all(configs):
    """By name, each config's `Record`. All must ask for the same ranks."""

    def run(config, hardware):
        from nemo_lite.training.strategy import strategy_of
        from nemo_lite.training.trainer import build_trainer

        settings, record = parse(config), Record(Path(config.model.path).parent)
        module = nemo_lite.GPTModule.from_config(config, rewards=[reward] * (config.task.name == "grpo"))
        options = {"max_steps": 2, "limit_val_batches": 0, "callbacks": [record]}
        trainer = build_trainer(settings, hardware, **options)
        trainer.fit(module, datamodule=nemo_lite.DataModule(module.prepared))
        strategy_of(trainer).close()
        return {key: value for key, value in vars(record).items() if not callable(value)}

    resolved = {name: Hardware.resolve(parse(config)) for name, config in configs.items()}

    def run_each():
        return {name: run(config, resolved[name]) for name, config in configs.items()}

    records = {}
    for name, found in run_on_ranks(run_each, next(iter(resolved.values())), timedelta(minutes=2)).items():
        records[name] = Record(found["folder"])
        vars(records[name]).update(found)
    return records


def records_fixture(config_of):
    """The selected cases with the same number of ranks run together, as starting the ranks is slow."""

    @pytest.fixture(scope="module")
    def records(request, tmp_path_factory):
        items = [item for item in request.session.items if item.module is request.module]
        selected, done = [item.callspec.params for item in items if "records" in item.fixturenames], {}

        def record(ranks, case):
            if ranks not in done:
                done[ranks] = {}
                cases = [each["case"] for each in selected if each["ranks"] == ranks]
                done[ranks] = run_all(
                    {each: config_of(each, ranks, tmp_path_factory.mktemp("case")) for each in cases}
                )
            return done[ranks][case]

        return record

    return records
