"""The benchmark's fixed work: model shapes, seeded rows, and the figure. The baselines share it."""

from typing import Any

import numpy as np

_LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8, "num_attention_heads": 32}
_QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128}


def _sizes(hidden: int, intermediate: int, layers: int, tied: bool) -> dict[str, Any]:
    widths = {"hidden_size": hidden, "intermediate_size": intermediate}
    return widths | {"num_hidden_layers": layers, "tie_word_embeddings": tied}


_EXPERTS = {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_QWEN3_MOE = (
    _QWEN3 | _EXPERTS | {"model_type": "qwen3_moe", "num_attention_heads": 32, "num_key_value_heads": 4}
)
# Arguments of transformers.AutoConfig.for_model. The weights are random.
SHAPES: dict[str, dict[str, Any]] = {
    "1b": _LLAMA | _sizes(2048, 8192, 16, tied=True),
    "3b": _LLAMA | _sizes(3072, 8192, 28, tied=True) | {"num_attention_heads": 24},  # Llama-3.2-3B
    "8b": _LLAMA | _sizes(4096, 14336, 32, tied=False),
    "qwen3": _QWEN3 | _sizes(2048, 6144, 28, tied=True) | {"num_attention_heads": 16},  # Qwen3-1.7B
    "qwen3-8b": _QWEN3 | _sizes(4096, 12288, 36, tied=False) | {"num_attention_heads": 32},
    "qwen3-32b": _QWEN3 | _sizes(5120, 25600, 64, tied=False) | {"num_attention_heads": 64},
    "moe-30b": _QWEN3_MOE | _sizes(2048, 6144, 48, tied=False),  # Qwen3-30B-A3B
    "moe": _QWEN3_MOE | _sizes(2048, 6144, 4, tied=False) | {"vocab_size": 12800},  # A twelfth of it.
    # Granite-3.1-3B-A800M
    "granite-moe": {"model_type": "granitemoe", "vocab_size": 49155, "num_attention_heads": 24}
    | _sizes(1536, 512, 32, tied=True)
    | {"num_key_value_heads": 8, "num_local_experts": 40, "num_experts_per_tok": 8},
    "phi4-mini": {"model_type": "phi3", "vocab_size": 200064, "num_attention_heads": 24}
    | _sizes(3072, 8192, 32, tied=True)
    | {"num_key_value_heads": 8, "partial_rotary_factor": 0.75},
    # These are transformers' default shapes, cut in depth so that the baselines fit one card too.
    "qwen3.5": {"model_type": "qwen3_5_text", "vocab_size": 248320, "num_hidden_layers": 4},  # Qwen3.5-9B
    "gemma3": {"model_type": "gemma3_text", "vocab_size": 262208, "num_hidden_layers": 12},
    "gemma4": {"model_type": "gemma4_text", "vocab_size": 262144, "num_hidden_layers": 12}
    | {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0},
    "gpt-oss": {"model_type": "gpt_oss", "vocab_size": 201088, "num_hidden_layers": 2}
    | {"num_local_experts": 32},  # gpt-oss-20b
    "glm-4.7-flash": {"model_type": "glm4_moe_lite", "vocab_size": 154880, "num_attention_heads": 20}
    | _sizes(2048, 10240, 47, tied=False),
    # Moonlight-16B-A3B, cut in depth and in its vocabulary.
    "moonlight": {"model_type": "deepseek_v3", "vocab_size": 12800, "moe_intermediate_size": 1408}
    | _sizes(2048, 11264, 5, tied=False)
    | {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": None, "first_k_dense_replace": 1}
    | {
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "n_group": 1,
        "topk_group": 1,
    },
}
ROWS_PER_STEP = {"sft": 64, "dpo": 32}
MAX_LENGTH = 4096
WARM_UP, STEPS = 3, 12

Row = dict[str, list[int]]


def rows(count: int, seed: int = 0, length: int | None = None) -> list[Row]:
    """Of log-normal length (median 512) or of one `length`, 40% of it prompt. SFT uses prompt + chosen."""
    rng = np.random.default_rng(seed)

    def tokens(length: float) -> list[int]:
        return rng.integers(10, 49000, max(int(length), 1)).tolist()

    lengths = [length] * count if length else np.clip(rng.lognormal(np.log(512), 0.8, count), 32, MAX_LENGTH)
    return [
        {
            "prompt": tokens(0.4 * n),
            "chosen": tokens(0.6 * n),
            "rejected": tokens(0.6 * n * rng.uniform(0.5, 1.0)),
        }
        for n in lengths
    ]


def steps(task: str) -> list[list[Row]]:
    """The rows of each optimizer step, in order."""
    size = ROWS_PER_STEP[task]
    everything = rows(size * STEPS)
    return [everything[start : start + size] for start in range(0, len(everything), size)]


Call = list[tuple[list[int], int]]  # Prompts, each with the number of tokens to generate.


def _rollouts() -> list[Call]:
    """32 prompts (median 384 tokens) with 8 samples each (median 512). One prompt's samples are alike."""
    rng, calls = np.random.default_rng(0), list[Call]()
    for _ in range(4):
        calls.append([])
        for _ in range(32):
            size = int(np.clip(rng.lognormal(np.log(384), 0.6), 32, 2048))
            lengths = rng.lognormal(rng.normal(np.log(512), 0.5), 0.4, 8).clip(16, 2048)
            prompt = rng.integers(10, 49000, size).tolist()
            calls[-1] += [(prompt, int(length)) for length in lengths]
    return calls


def _alike(count: int, size: int, length: int) -> list[Call]:
    calls = np.random.default_rng(count).integers(10, 49000, (4, count, size)).tolist()
    return [[(prompt, length) for prompt in call] for call in calls]


GENERATION = {
    "rollouts": _rollouts,
    "uniform": lambda: _alike(256, 128, 512),
    "single": lambda: _alike(1, 128, 256),
    "long": lambda: _alike(16, 8000, 256),
}


def answers(task: str) -> list[str]:
    return ["chosen"] if task == "sft" else ["chosen", "rejected"]


def useful_tokens(row: Row, task: str) -> int:
    """Tokens that a row counts for in tokens/s, however a trainer lays them out."""
    return sum(len(row["prompt"]) + len(row[answer]) for answer in answers(task))


def report(name: str, task: str, step_ends: list[float], peak_bytes: int) -> None:
    tokens = [sum(useful_tokens(row, task) for row in step) for step in steps(task)]
    print(result_line(name, np.array(tokens[WARM_UP:]), np.diff(step_ends)[WARM_UP - 1 :], peak_bytes))


def result_line(name: str, tokens: np.ndarray, seconds: np.ndarray, peak_bytes: int) -> str:
    """The figure is the median of the steps' tokens/s after warm-up. The mean shows stalls."""
    return (
        f"RESULT {name}: median {np.median(tokens / seconds):.0f} tokens/s, "
        f"mean {tokens.sum() / seconds.sum():.0f}, peak {peak_bytes / 2**30:.1f} GiB"
    )
