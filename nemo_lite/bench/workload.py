"""The benchmark's fixed work: model shapes, seeded rows, and the figure. The baselines share it."""

import numpy as np

_LLAMA = {"vocab_size": 128256, "num_key_value_heads": 8, "num_attention_heads": 32}
SHAPES = {  # keyword arguments of transformers.LlamaConfig; weights are random
    "1b": _LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8b": _LLAMA
    | {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "tie_word_embeddings": False,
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
