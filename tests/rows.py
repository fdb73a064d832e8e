"""Seeded rows of uneven length for each task. A tiny model's tokens are their bytes."""

import random

TASKS = ("sft", "dpo", "kto", "reward", "seq_cls")
HEADS = {"reward": 1, "seq_cls": 3}


def make_rows(task, count=7, seed=0, longest=24):
    rng = random.Random(seed)

    def text(first=""):
        return first + "".join(rng.choices("abcdefgh ", k=rng.randint(1, longest)))

    def row(number):
        if task in ("dpo", "reward"):
            return {"prompt": text(), "chosen": text("Y"), "rejected": text("N")}
        if task == "seq_cls":
            return {"text": text(), "label": number % 3}
        label = {"label": number % 3 != 0} if task == "kto" else {}
        return {"prompt": text(), "completion": text("A"), **label}

    return [row(number) for number in range(count)]
