"""Tiny Hugging Face models with the bundled byte-level tokenizer, and short runs on them."""

import json
import shutil

import torch
import transformers

import nemo_lite
from nemo_lite.hf.source import TINY_MODEL

transformers.utils.logging.disable_progress_bar()


def make_model(folder, head=None, seed=0, **config):
    """`head` gives a `score` head of that size. Norms and biases are random too, so a mix-up shows."""
    values = json.loads((TINY_MODEL / "config.json").read_text())
    values |= {"initializer_range": 0.08} | config
    for key in ("architectures", "torch_dtype", "dtype"):
        values.pop(key, None)
    hf_config = transformers.AutoConfig.for_model(**values)
    torch.manual_seed(seed)
    if head is None:
        model = transformers.AutoModelForCausalLM.from_config(hf_config)
    else:
        hf_config.num_labels = head
        model = transformers.AutoModelForSequenceClassification.from_config(hf_config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
    shutil.copytree(TINY_MODEL, folder)
    model.save_pretrained(folder)
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def train(output_dir, *overrides, callbacks=()):
    """On the CPU unless an override says otherwise."""
    defaults = ["trainer.accelerator=cpu", "logger=none", f"output_dir={output_dir}"]
    return nemo_lite.train(nemo_lite.load_config([*defaults, *overrides]), callbacks=callbacks)


def metric_lines(output_dir, having="loss"):
    lines = [json.loads(line) for line in (output_dir / "metrics.jsonl").read_text().splitlines()]
    return [line for line in lines if having in line]
