"""Baseline: TRL with Liger kernels, bf16 autocast over fp32 weights, no recomputation.

peer_trl.py sft|dpo|distill [ROWS_PER_MICRO_BATCH [SHAPE]]

SFT is padding-free on FlashAttention-2. It is padded where that kernel cannot serve: for DeltaNet, for
sinks and for heads of 512. DPO is padded: TRL 1.20 has no other mode. Experts run on torch's grouped product,
with bf16 weights, as autocast does not reach it. Distillation is GKD on given answers, from a teacher of
Qwen3-8B's shape in bf16. It is slow, so it runs only three steps.
"""

import importlib
import sys
import tempfile
import time
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers

from nemo_lite.bench import workload

task = sys.argv[1]
micro = int(sys.argv[2]) if len(sys.argv) > 2 else {"sft": 16, "dpo": 2, "distill": 1}[task]
shape_name = sys.argv[3] if len(sys.argv) > 3 else "1b"
shape = workload.SHAPES[shape_name]
has_experts = "num_experts_per_tok" in shape or shape_name == "gpt-oss"
attention = {"qwen3.5": "sdpa", "gemma4": "sdpa", "gpt-oss": "eager"}.get(shape_name, "packed")
if shape_name == "qwen3.5":  # nemo_lite lifts this refusal for heads of 128, so the baseline does too.
    importlib.import_module("fla.ops.common.chunk_o").TRITON_ABOVE_3_7_1 = True  # type: ignore[attr-defined]
LONGEST = workload.MAX_LENGTH + 1  # TRL appends an end token
bounds_of: list = [None, None]


def packed_attention(
    module: Any, q: Any, k: Any, v: Any, mask: Any, position_ids: Any, **layer: Any
) -> tuple:
    """torch's own FlashAttention-2, in place of the flash-attn package."""
    if bounds_of[0] is not position_ids:
        starts = (position_ids[0] == 0).nonzero()[:, 0]
        bounds_of[:] = position_ids, torch.nn.functional.pad(starts, (0, 1), value=q.shape[2]).int()
    q, k, v = (t[0].transpose(0, 1).bfloat16() for t in (q, k, v))
    sizes, options = (bounds_of[1], bounds_of[1], LONGEST, LONGEST), {"scale": layer["scaling"]}
    if window := layer.get("sliding_window"):
        options |= {"window_size_left": window - 1, "window_size_right": 0}
    out = torch.ops.aten._flash_attention_forward(q, k, v, *sizes, 0.0, True, False, **options)
    return out[0][None], None


def build(kernel: str, shape: dict[str, Any] = shape) -> transformers.PreTrainedModel:
    config = transformers.AutoConfig.for_model(**shape, max_position_embeddings=8192)
    options = (
        {"experts_implementation": "grouped_mm", "dtype": torch.bfloat16}
        if has_experts
        else {"dtype": torch.float32}
    )
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=kernel, **options)


class Clock(transformers.TrainerCallback):
    step_ends: ClassVar[list[float]] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        torch.cuda.synchronize()
        self.step_ends.append(time.perf_counter())


transformers.AttentionInterface.register("packed", packed_attention)
words = Tokenizer(
    models.WordLevel({f"w{i}": i for i in range(min(49000, shape["vocab_size"]))}, unk_token="w0")
)
words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2", pad_token="w1")
steps = workload.steps("sft")[workload.WARM_UP - 1 :][:3] if task == "distill" else workload.steps(task)
data = Dataset.from_list(
    [
        {column: "".join(f" w{i % shape['vocab_size']}" for i in ids) for column, ids in row.items()}
        for step in steps
        for row in step
    ]
)
common = dict(  # noqa: C408
    output_dir=tempfile.mkdtemp(),
    max_steps=len(steps),
    per_device_train_batch_size=micro,
    gradient_accumulation_steps=len(steps[0]) // micro,
    bf16=True,
    max_length=None,
    gradient_checkpointing=False,
    use_liger_kernel=True,
    liger_kernel_config={"swiglu": False} if has_experts else None,  # It would replace the experts.
    train_sampling_strategy="sequential",
    report_to=[],
    save_strategy="no",
    logging_steps=1000,
    disable_tqdm=True,
)
if task == "sft":
    data = data.remove_columns("rejected").rename_column("chosen", "completion")
    trainer = trl.SFTTrainer(
        build(attention),
        trl.SFTConfig(**common, padding_free=attention == "packed"),
        train_dataset=data,
        processing_class=tokenizer,
    )
elif task == "distill":
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    rows = [
        {"prompt": "", "input_ids": row["prompt"] + row["chosen"]}
        | {"completion_mask": [0] * len(row["prompt"]) + [1] * len(row["chosen"])}
        for step in steps
        for row in step
    ]
    teacher = build("sdpa", workload.SHAPES["qwen3-8b"]).bfloat16()
    config = GKDConfig(**common, lmbda=0.0, beta=1.0)
    trainer = GKDTrainer(build("sdpa"), teacher, config, None, Dataset.from_list(rows), None, tokenizer)
else:
    trainer = trl.DPOTrainer(
        build("sdpa"),
        ref_model=build("sdpa").bfloat16(),
        args=trl.DPOConfig(**common),
        train_dataset=data,
        processing_class=tokenizer,
    )
trainer.add_callback(Clock())
trainer.train()
name, peak = f"trl {task} bf16 {shape_name}", torch.cuda.max_memory_allocated()
if task == "distill":
    tokens = [sum(workload.useful_tokens(row, "sft") for row in step) for step in steps[1:]]
    print(workload.result_line(name, np.array(tokens), np.diff(Clock.step_ends), peak))
else:
    workload.report(name, task, Clock.step_ends, peak)
