"""The rows of the checked step. Where the model would write the answers, they are made up."""

from dataclasses import replace

import numpy as np

from nemo_lite.data.example import Example, TokenSequence
from nemo_lite.tasks.grpo import ADVANTAGE, VALUE_WIDTH, GRPOTask
from nemo_lite.training.prepared_run import PreparedRun

_PROMPTS, _SAMPLES, _LONGEST = 8, 3, 24


def first_examples(prepared: PreparedRun) -> list[Example]:
    """Sampled answers could differ between the two sides of the check, as rounding decides close calls."""
    stored = [prepared.data.train[row] for row in prepared.order.batch(0).tolist()]
    settings, task = prepared.settings, prepared.task
    if settings.task.spec.rows != "prompt":
        return stored
    random, examples = np.random.default_rng(0), []
    for group, row in enumerate(stored[:_PROMPTS]):
        prompt = row.sequences[0].tokens
        room = min(_LONGEST, settings.generate.max_new_tokens, prepared.longest_sequence - len(prompt))
        for length in random.integers(1, room + 1, min(settings.generate.samples, _SAMPLES)):
            tokens = np.concatenate([prompt, random.integers(prepared.source.vocab_size, size=length)])
            sequence = TokenSequence(tokens.astype(np.int32), np.arange(len(tokens)) >= len(prompt))
            examples.append(Example((sequence,), len(prompt) - 1, row.label, group=group))
    if not isinstance(task, GRPOTask):
        return examples
    counts = np.array([example.sequences[0].is_target.sum() for example in examples])
    for index, (example, weight) in enumerate(zip(examples, task.token_weights(counts), strict=True)):
        values = np.full((counts[index], VALUE_WIDTH), np.nan, np.float32)
        values[:, ADVANTAGE] = random.normal()
        sequence = TokenSequence.weighted(
            example.sequences[0].tokens, example.sequences[0].is_target * weight
        )
        examples[index] = replace(example, sequences=(replace(sequence, values=values),))
    return examples
