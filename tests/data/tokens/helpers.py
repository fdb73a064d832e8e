import datetime
import functools
import importlib.util
import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from nemo_lite.config.schema import Settings
from nemo_lite.data.prediction import prepare_prediction
from nemo_lite.data.prepare import prepare_data
from nemo_lite.hf.source import TINY_MODEL, ModelSource
from tests.settings import settings_for

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRL_TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
DAY = datetime.date(2025, 3, 9)
BOS, EOS, IM_END = 257, 258, 260
LLAMA3_TOKENS = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def trl_template(name):
    return (TRL_TEMPLATES / f"{name}.jinja").read_text()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@functools.cache
def _defaults(task):
    return settings_for(f"task={task}").model_dump()


class Project:
    """A folder with data files, a cache and, once `model` is called, a variant of the tiny model."""

    def __init__(self, folder):
        self.folder, self.model_path = folder, None

    def model(self, template=None, tokens=(), head=None, **config):
        path = Path(shutil.copytree(TINY_MODEL, self.folder / "model", dirs_exist_ok=True))
        if template:
            (path / "chat_template.jinja").write_text(template)
        tokenizer = Tokenizer.from_file(str(path / "tokenizer.json"))
        tokenizer.add_special_tokens(list(tokens))
        tokenizer.save(str(path / "tokenizer.json"))
        if head:
            save_file({"score.weight": np.zeros((len(head), 64), np.float32)}, path / "model.safetensors")
            config |= {"architectures": ["LlamaForSequenceClassification"], "id2label": dict(enumerate(head))}
        sizes = {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": 4096}
        edit_json(path / "config.json", **sizes | config)
        self.model_path = str(path)
        return path

    def write(self, name, rows):
        (self.folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(self.folder / name)

    def settings(self, task="sft", problem_type=None, model=(), loss=(), seed=0, **data):
        for split in {"train", "val", "test"} & data.keys():
            if isinstance(data[split], list):
                data[split] = self.write(f"{split}.jsonl", data[split])
        values = _defaults(task)
        values = values | {
            "task": values["task"] | {"problem_type": problem_type},
            "model": values["model"] | {"path": self.model_path} | dict(model),
            "loss": values["loss"] | dict(loss),
            "data": values["data"] | data,
            "seed": seed,
            "cache_dir": str(self.folder / "cache"),
        }
        settings = Settings.model_validate(values)
        self.source = ModelSource.open(settings.model)
        return settings

    def prepare(self, train, task="sft", date=DAY, is_resumed=False, **options):
        return prepare_data(self.settings(task, train=train, **options), self.source, date, is_resumed)

    def predict(self, test, **options):
        return prepare_prediction(self.settings(test=test, **options), self.source, DAY)

    def decode(self, tokens):
        tokenizer = Tokenizer.from_file(str(self.source.folder / "tokenizer.json"))
        return tokenizer.decode(list(tokens), skip_special_tokens=False)

    def texts(self, example):
        return [self.decode(sequence.tokens) for sequence in example.sequences]

    def row_targets(self, examples):
        """The targets of each row, over all of its examples."""
        rows = [examples.of_rows(np.array([row])) for row in range(len(examples.row_starts))]
        return [[text for index in row for text in self.targets(examples[index])] for row in rows]

    def targets(self, example, index=0):
        """Each unbroken run of target tokens, as text."""
        sequence = example.sequences[index]
        edges = np.flatnonzero(np.diff(sequence.is_target, prepend=False, append=False))
        return [self.decode(sequence.tokens[start:end]) for start, end in edges.reshape(-1, 2)]
