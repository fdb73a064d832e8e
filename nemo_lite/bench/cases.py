"""What the benchmark can run, as files and overrides for the ordinary recipe."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_lite.bench import workload
from nemo_lite.hf.source import TINY_MODEL


@dataclass(frozen=True)
class Case:
    task: str = "sft"
    precision: str = "bf16"
    remark: str = ""
    shape: str = "1b"
    micro_batch_tokens: int = 16384  # as in the Megatron baseline
    row_length: int | None = None  # in place of the workload's lengths
    step_tokens: int = 32768  # with row_length
    overrides: tuple[str, ...] = ()
    baselines: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return " ".join(filter(None, ["nemo_lite", self.task, self.precision, self.remark]))

    @property
    def rows_per_step(self) -> int:
        if self.row_length:
            return self.step_tokens // self.row_length
        return workload.ROWS_PER_STEP["dpo" if self.task in ("dpo", "reward") else "sft"]

    def write(self, folder: Path) -> list[str]:
        """Write the model's config and the rows, and return the recipe's overrides."""
        # A classifier reads only text, and this tokenizer gives a BOS and then a token for each letter.
        shutil.copytree(TINY_MODEL, folder / "model")
        config = {"model_type": "llama", "max_position_embeddings": 32768, **workload.SHAPES[self.shape]}
        (folder / "model" / "config.json").write_text(json.dumps(config))
        rows = workload.rows(self.rows_per_step * workload.STEPS, length=self.row_length)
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
            f"data.micro_batch_tokens={self.micro_batch_tokens}",
            "optim.lr=1e-5",
            "optim.weight_decay=0.01",
            "trainer.accelerator=gpu",
            "trainer.devices=1",
            f"trainer.max_steps={workload.STEPS}",
            "checkpoint.keep_last=0",
            f"output_dir={folder / 'run'}",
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


_CONSUMER_CARD = ("peft=lora", "model.backend=torch", "model.recompute=full")
CASES = {
    "sft": Case(baselines=("peer_mcore.py sft bf16", "peer_trl.py sft")),
    "sft-fp8": Case(precision="fp8", baselines=("peer_mcore.py sft fp8",)),
    "dpo": Case("dpo", baselines=("peer_mcore.py dpo bf16", "peer_trl.py dpo")),
    "dpo-cached": Case("dpo", remark="cached"),  # it finds what `dpo` left
    "kto": Case("kto"),
    "reward": Case("reward"),
    "seq_cls": Case("seq_cls"),
    "lora-8b": Case(remark="lora 8b", shape="8b", micro_batch_tokens=8192, overrides=("peft=lora",)),
    "lora-8b-small": Case(
        remark="lora 8b torch recompute",
        shape="8b",
        micro_batch_tokens=4096,
        row_length=4096,
        step_tokens=4096,
        overrides=_CONSUMER_CARD,
    ),
} | {
    f"rows-{size}k": Case(remark=f"{size}k rows", row_length=size * 1024, micro_batch_tokens=size * 1024)
    for size in (4, 8, 16, 32)
}
