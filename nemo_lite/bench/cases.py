"""What the benchmark can run, as files and overrides for the ordinary recipe."""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nemo_lite.bench import workload
from nemo_lite.hf.source import TINY_MODEL


@dataclass(frozen=True)
class Case:
    task: str = "sft"
    precision: str = "bf16"
    shape: str = "1b"
    micro_batch_tokens: int | None = 16384  # The Megatron baseline has this budget. None takes the default.
    row_length: int | None = None  # in place of the workload's lengths
    step_tokens: int = 32768  # with row_length
    rows: int | None = None  # Those of a step, in place of the workload's number.
    teacher: str | None = None  # A shape.
    overrides: tuple[str, ...] = ()
    baselines: tuple[str, ...] = ()

    @property
    def rows_per_step(self) -> int:
        if self.row_length:
            return self.step_tokens // self.row_length
        return self.rows or workload.ROWS_PER_STEP["dpo" if self.task in ("dpo", "reward") else "sft"]

    def write(self, folder: Path) -> list[str]:
        """Write the model's config and the rows, and return the recipe's overrides."""
        # A classifier reads only text, and this tokenizer gives a BOS and then a token for each letter.
        shapes = {"model": self.shape} | ({"teacher": self.teacher} if self.teacher else {})
        for name, shape in shapes.items():
            shutil.copytree(TINY_MODEL, folder / name)
            config = {"max_position_embeddings": 32768, **workload.SHAPES[shape]}
            (folder / name / "config.json").write_text(json.dumps(config))
        rows = workload.rows(self.rows_per_step * workload.STEPS, length=self.row_length)
        vocabulary = config["vocab_size"]  # In a small one, the ids wrap around.
        rows = [
            {column: [token % vocabulary for token in ids] for column, ids in row.items()} for row in rows
        ]
        lines = (json.dumps(self._row(row, number)) + "\n" for number, row in enumerate(rows))
        (folder / "rows.jsonl").write_text("".join(lines))
        return [
            f"task={self.task}",
            f"precision={self.precision}",
            f"model.path={folder / 'model'}",
            "model.random_init=true",
            f"data.train={folder / 'rows.jsonl'}",
            "data.shuffle=false",
            f"data.global_batch_size={self.rows_per_step}",
            f"data.micro_batch_tokens={self.micro_batch_tokens or 'null'}",
            "optim.lr=1e-5",
            "optim.weight_decay=0.01",
            "trainer.accelerator=gpu",
            "trainer.devices=1",
            f"trainer.max_steps={workload.STEPS}",
            "checkpoint.keep_last=0",
            f"output_dir={folder / 'run'}",
            *([f"model.teacher={folder / 'teacher'}", "task.on_policy=0"] if self.teacher else []),
            *self.overrides,
        ]

    def _row(self, row: workload.Row, number: int) -> dict[str, Any]:
        if self.task in ("dpo", "reward"):
            return row
        if self.task == "seq_cls":
            letters = (chr(ord("a") + token % 26) for token in row["prompt"][1:] + row["chosen"])
            return {"text": "".join(letters), "label": number % 2}
        label = {"label": number % 2 == 0} if self.task == "kto" else {}
        return {"prompt": row["prompt"], "completion": row["chosen"], **label}


_LORA, _NF4 = "peft=lora", "model.quantize=nf4"
_TORCH, _RECOMPUTE = "model.backend=torch", "model.recompute=full"
_ONE_LONG_ROW = Case(shape="8b", micro_batch_tokens=4096, row_length=4096, step_tokens=4096)
_LORA_8B = Case(shape="8b", micro_batch_tokens=8192)
_QWEN3 = Case(shape="qwen3", micro_batch_tokens=None)
_MOE_30B = Case(shape="moe-30b", micro_batch_tokens=None, overrides=(_LORA, "peft.rank=8", _RECOMPUTE))
_MOONLIGHT = Case(shape="moonlight", micro_batch_tokens=None)
CASES = {
    "sft": Case(baselines=("peer_mcore.py sft bf16", "peer_trl.py sft")),
    "sft-fp8": Case(precision="fp8", baselines=("peer_mcore.py sft fp8",)),
    "dpo": Case("dpo", baselines=("peer_mcore.py dpo bf16", "peer_trl.py dpo")),
    "dpo-cached": Case("dpo"),  # It finds the reference numbers that `dpo` left.
    "kto": Case("kto"),
    "reward": Case("reward"),
    "seq_cls": Case("seq_cls"),
    "sft-torch": Case(overrides=(_TORCH,)),
    "sft-transformers": Case(overrides=("model.backend=transformers",), baselines=("peer_trl.py sft",)),
    "qwen3": replace(_QWEN3, baselines=tuple(f"peer_mcore.py sft bf16 {n} qwen3" for n in (8192, 12288))),
    "qwen3-fp8": replace(_QWEN3, precision="fp8"),
    "qwen3-torch": replace(_QWEN3, overrides=(_TORCH,)),
    "distill": replace(
        _QWEN3, task="distill", teacher="qwen3-8b", baselines=("peer_trl.py distill 1 qwen3",)
    ),
    "moe": Case(
        shape="moe",
        micro_batch_tokens=None,
        baselines=("peer_mcore.py sft bf16 16384 moe", "peer_trl.py sft 16 moe"),
    ),
    "moe-30b": _MOE_30B,
    "moe-30b-nf4": replace(_MOE_30B, micro_batch_tokens=8192, overrides=(*_MOE_30B.overrides, _TORCH, _NF4)),
    "granite-moe": Case(shape="granite-moe", micro_batch_tokens=None),
    "phi4-mini": Case(shape="phi4-mini", micro_batch_tokens=None, overrides=(_LORA,)),
    "offload-8b": Case(shape="8b", micro_batch_tokens=None, rows=256, overrides=("optim.offload=true",)),
    "moonlight": _MOONLIGHT,
    "moonlight-transformers": replace(_MOONLIGHT, overrides=("model.backend=transformers",)),
    "lora-3b": Case(shape="3b", micro_batch_tokens=None, overrides=(_LORA,)),
    "lora-3b-torch": Case(shape="3b", micro_batch_tokens=None, overrides=(_LORA, _TORCH)),
    "lora-8b": replace(_LORA_8B, overrides=(_LORA,)),
    "lora-8b-torch": replace(_LORA_8B, overrides=(_LORA, _TORCH)),
    "qlora-8b": replace(_LORA_8B, overrides=(_LORA, _TORCH, _NF4)),
    "lora-8b-small": replace(_ONE_LONG_ROW, overrides=(_LORA, _TORCH, _RECOMPUTE)),
    "qlora-8b-small": replace(_ONE_LONG_ROW, overrides=(_LORA, _TORCH, _RECOMPUTE, _NF4)),
}
CASES |= {
    shape: Case(shape=shape, micro_batch_tokens=None, baselines=(f"peer_trl.py sft {rows} {shape}",))
    for shape, rows in {"qwen3.5": 2, "gemma3": 16, "gemma4": 4, "gpt-oss": 2}.items()
}
CASES |= {f"rows-{k}k": Case(row_length=k * 1024, micro_batch_tokens=k * 1024) for k in (4, 8, 16, 32)}
CASES |= {f"{name}-torch": replace(CASES[name], overrides=(_TORCH,)) for name in ("rows-16k", "rows-32k")}
