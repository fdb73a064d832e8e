"""Generate from a callback, and compare with transformers on the weights that the run exports."""

import json
from dataclasses import asdict
from unittest import mock

import lightning
import torch
import transformers

from nemo_lite.backends.runtime import import_megatron
from nemo_lite.hf.plain_torch import plain_delta_rules
from tests.models import train, write_rows

import_megatron()
from nemo_lite.generation import own_layers  # noqa: E402
from nemo_lite.generation.pages import Pace  # noqa: E402

PROMPTS = [[(7 * length + 3 * i) % 250 for i in range(length)] for length in (1, 2, 19, 5, 45)]
SAMPLED = {"temperature": 0.8, "samples": 3, "max_new_tokens": 11}
# With these, prompts go in pieces, a window's pages wrap round, and the device runs ahead of the host.
SMALL = Pace(page=4, prefill=16, burst=3, replies=8)


class Generate(lightning.Callback):
    """After each step it generates once for each of `calls`. The last results go to a file of each rank."""

    def __init__(self, folder, calls, prompts=PROMPTS, pace=SMALL):
        self.folder, self.calls, self.prompts, self.pace = folder, calls, prompts, pace

    def on_train_batch_end(self, trainer, module, *_):
        paces = dict.fromkeys(own_layers.PACES, self.pace) if self.pace else {}
        with mock.patch.dict(own_layers.PACES, paces):
            results = [module.generate(self.prompts, **options) for options in self.calls]
        (self.folder / f"rank-{trainer.global_rank}.json").write_text(json.dumps(results, default=asdict))


def generated(
    folder, model, *overrides, calls=({"max_new_tokens": 11}, SAMPLED), callback=Generate, **options
):
    """The results after two steps, which are the same on all ranks, and the exported model's folder."""
    folder.mkdir(exist_ok=True)
    rows = write_rows(folder / "rows.jsonl", [{"text": f"Row {n} of {'four' * n}"} for n in range(4)])
    given = [f"model.path={model}", f"data.train={rows}", "data.global_batch_size=4", "trainer.max_steps=2"]
    given += ["optim.lr=3e-3", "optim.eps=1e-3", "checkpoint.keep_last=0", *overrides]
    result = train(folder / "run", *given, callbacks=[callback(folder, calls, **options)])
    first, *others = (json.loads(path.read_text()) for path in sorted(folder.glob("rank-*.json")))
    assert all(other == first for other in others)
    return first, result.hf_dir


def reference_log_probs(model, prompt, completion, temperature):
    tokens = torch.tensor([prompt + completion["token_ids"]], device=model.device)
    with torch.no_grad(), plain_delta_rules(model):
        logits = model(tokens, use_cache=False).logits[0, len(prompt) - 1 : -1].float()
    return (logits / temperature).log_softmax(1).cpu()


def load_reference(folder, dtype=torch.float32):
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": dtype}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def assert_equals_transformers(results, folder):
    """A reply in which each token is the likeliest after those before it is the greedy one."""
    model, (greedy, sampled) = load_reference(folder), results
    for prompt, best, samples in zip(PROMPTS, greedy, sampled, strict=True):
        for completion, temperature in [(best, 1), *((each, SAMPLED["temperature"]) for each in samples)]:
            expected, ids = (
                reference_log_probs(model, prompt, completion, temperature),
                completion["token_ids"],
            )
            assert completion is not best or expected.argmax(1).tolist() == ids
            found = torch.tensor(completion["log_probs"])
            torch.testing.assert_close(found, expected[range(len(ids)), ids], atol=1e-5, rtol=0)
        assert len({tuple(each["token_ids"]) for each in samples}) == len(samples)
    assert sum(map(len, token_ids(results))) > 120  # Replies that end at once would check little.


def token_ids(results):
    greedy, sampled = results
    return [each["token_ids"] for samples in (greedy, *sampled) for each in samples]
