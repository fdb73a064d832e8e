import torch
import torch.distributed as dist

from nemo_lite.launch.hardware import Hardware
from nemo_lite.launch.ranks import run_on_ranks
from nemo_lite.rewards import Group, Rewards
from tests.settings import settings_for

CPU = torch.device("cpu")
QUESTION = [{"role": "user", "content": "Well?"}]


def rewards_for(*overrides, functions=()):
    return Rewards.of(settings_for("trainer.accelerator=cpu", *overrides), functions)


def group(texts, prompt=QUESTION, is_cut=False, **columns):
    """A completion has a token for each character."""
    ids = [list(text.encode()) for text in texts]
    if not isinstance(prompt, str):
        texts = [[{"role": "assistant", "content": text}] for text in texts]
    return Group([prompt] * len(texts), columns, texts, ids, [is_cut] * len(texts))


def on_ranks(work, *overrides):
    settings = settings_for("trainer.accelerator=cpu", *overrides)
    return run_on_ranks(work, Hardware.resolve(settings), settings.parallel.timeout)


def scored(rewards, groups):
    """On one rank. `groups` is a list, or a generator of indices and groups."""
    finished = enumerate(groups) if isinstance(groups, list) else groups
    return on_ranks(lambda: rewards.score(finished, dist.group.WORLD, CPU, 3, 10))
