"""Seeded inputs of any size for `bench commands`: rows, a model and finished runs."""

import json
import random
import shutil
import string
from pathlib import Path
from typing import Any

import nemo_lite
from nemo_lite.checkpoint.run_folder import RunFolder

_LOGGED_STEPS = 1000


def sentence(draw: random.Random) -> str:
    """Of about 20 letters. The tiny model's tokenizer makes a token of each."""
    words = ("".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 6))) for _ in range(4))
    return " ".join(words)


def rows(folder: Path, task: str, count: int) -> Path:
    draw, path = random.Random(count), folder / f"{task}-{count}.jsonl"
    path.write_text("".join(json.dumps(_row(task, number, draw)) + "\n" for number in range(count)))
    return path


def _row(task: str, number: int, draw: random.Random) -> dict[str, Any]:
    def turn(role: str) -> list[dict[str, str]]:
        return [{"role": role, "content": sentence(draw)}]

    if task == "seq_cls":
        return {"text": sentence(draw), "label": number % 4}
    if task in ("dpo", "reward"):
        return {"prompt": turn("user"), "chosen": turn("assistant"), "rejected": turn("assistant")}
    label = {"label": number % 2 == 0} if task == "kto" else {}
    return {"prompt": turn("user"), "completion": turn("assistant"), **label}


def model(folder: Path, layers: int = 2, width: int = 64, seed: int = 0) -> Path:
    """The bundled tiny Llama in another size, with stored weights and room for a long chat."""
    import torch
    import transformers

    from nemo_lite.hf.source import TINY_MODEL

    transformers.logging.disable_progress_bar()
    path = shutil.copytree(TINY_MODEL, folder / f"model-{layers}-{width}-{seed}")
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 2 * width}
    config = transformers.AutoConfig.from_pretrained(
        path, **sizes, head_dim=width // 4, max_position_embeddings=2**17
    )
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(path)
    return path


def trained(folder: Path, overrides: list[str]) -> Path:
    """The folder of a run that has taken one step."""
    places = [f"output_dir={folder / 'trained'}", f"cache_dir={folder / 'cache'}"]
    return nemo_lite.train(nemo_lite.load_config([*overrides, *places, "trainer.max_steps=1"])).output_dir


def long_runs(run: Path, count: int) -> list[Path]:
    """Copies of a run's records, each with a seed and a long curve of its own."""
    first, draw = RunFolder(run), random.Random(count)
    names = first.final_metrics().keys() - {"step"}
    copies = [RunFolder(run.with_name(f"run-{number}")) for number in range(count)]
    for number, copy in enumerate(copies):
        shutil.copytree(run, copy.path, ignore=shutil.ignore_patterns("hf", "checkpoints", "tensorboard"))
        copy.config.write_text(first.config.read_text().replace("seed: 42", f"seed: {number}"))
        lines = (
            {"step": step} | {name: draw.random() for name in sorted(names)}
            for step in range(1, _LOGGED_STEPS + 1)
        )
        copy.metrics.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return [copy.path for copy in copies]
