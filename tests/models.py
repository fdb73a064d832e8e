"""Tiny Hugging Face models with the bundled byte-level tokenizer, and short runs on them."""

import json
import shutil

import torch
import transformers

import nemo_lite
from nemo_lite.hf.source import TINY_MODEL

transformers.utils.logging.disable_progress_bar()


_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
# Each has the traits that set its family apart.
FAMILIES = {
    "qwen3_moe": _EXPERTS | {"num_experts": 4, "norm_topk_prob": True},
    "qwen2_moe": _EXPERTS
    | {
        "num_experts": 4,
        "shared_expert_intermediate_size": 40,
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
    },
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 24},
    "granite": _GRANITE,
    "granitemoe": _GRANITE
    | {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 24,
        "tie_word_embeddings": True,
    },
    "glm4_moe": _EXPERTS
    | {
        "n_routed_experts": 12,
        "n_group": 3,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "attention_bias": True,
        "use_qk_norm": True,
        "num_hidden_layers": 3,
    },
}
FAMILIES = {name: config | {"model_type": name} for name, config in FAMILIES.items()}


def make_model(folder, head=None, seed=0, **config):
    """`head` gives a `score` head of that size. Norms and biases are random too, so a mix-up shows."""
    values = json.loads((TINY_MODEL / "config.json").read_text())
    values |= {"initializer_range": 0.08} | config
    for key in ("architectures", "torch_dtype", "dtype"):
        values.pop(key, None)
    hf_config = transformers.AutoConfig.for_model(**values)
    torch.manual_seed(seed)
    has_class = type(hf_config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if head is None or not has_class:
        model = transformers.AutoModelForCausalLM.from_config(hf_config)
    else:
        hf_config.num_labels = head
        model = transformers.AutoModelForSequenceClassification.from_config(hf_config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
        for name, bias in model.named_buffers():
            if name.endswith("correction_bias"):
                bias.normal_(0, 0.1)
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
