"""Short runs that generate, through `nemo_lite.train`."""

import json
from unittest import mock

import nemo_lite
from nemo_lite.commands import supervisor
from tests.models import make_model, write_rows
from tests.online.checks import END_TOKENS, ROWS
from tests.settings import config_for

REWARD = "+rewards.own=tests.online.checks.reward"


def inputs(folder, task="grpo", rows=ROWS, **model):
    """The overrides for a tiny model and its rows: two steps an epoch."""
    path = make_model(folder / "model", eos_token_id=END_TOKENS, **model)
    given = [f"task={task}", f"model.path={path}", f"data.train={write_rows(folder / 'rows.jsonl', rows)}"]
    given += ["data.global_batch_size=4", "generate.max_new_tokens=9", "optim.lr=3e-3", "optim.eps=1e-3"]
    return given + ["generate.samples=3"] * (task == "grpo")


def train(folder, *overrides, **arguments):
    config = config_for("trainer.accelerator=cpu", "logger=none", f"output_dir={folder}", *overrides)
    with mock.patch.object(supervisor, "save_plot", lambda path, _: path.write_bytes(b"")):
        return nemo_lite.train(config, **arguments)


def lines_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def completions(folder):
    """By step's file: each rollout's row, sample and tokens."""
    return {
        path.name: [(line["row"], line["sample"], line["completion_ids"]) for line in lines_in(path)]
        for path in sorted(folder.glob("rollouts/*"))
    }
