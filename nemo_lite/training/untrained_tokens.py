"""A base model often has tokens that its pre-training never saw, and a frozen embedding cannot learn them."""

import torch
from torch import Tensor

from nemo_lite.data.prepare import PreparedData
from nemo_lite.families.trained import TokenRows, TrainedModel
from nemo_lite.hf.source import ModelSource
from nemo_lite.hf.tokenizer import has_tokenizer, load_tokenizer
from nemo_lite.hf.weights import InitialWeights
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError

_NEAR = 0.1  # This is a share of the usual distance between a row and the mean row.
_ROWS_AT_ONCE = 4096
_TOKENS_SHOWN = 5


def rows_to_learn(
    model: TrainedModel,
    weights: InitialWeights | None,
    source: ModelSource,
    data: PreparedData,
    may_resume: bool,
) -> TokenRows:
    """The rows that LoRA must train beside its adapters. Without `weights`, only end tokens are known."""
    if model.head_size is not None:
        return {}
    architecture, found = model.architecture, {}
    head = architecture.embedding if architecture.tied else architecture.lm_head
    adapter = weights.adapter if weights and model.peft.is_lora else None
    for name in sorted({architecture.embedding, head} - model.updated):
        ids = set()
        if weights is not None:
            targets = set(data.train.target_tokens().tolist())
            if name != head:  # Looking the pad token up gives its row no gradient.
                targets.discard(architecture.pad_token_id)
            ids = _untrained(weights.read(name), targets - model.token_rows.get(name, set()), source)
        if ids and adapter and name in adapter.frozen_tensors:
            # PEFT stores a resized matrix that it never trained, and a run that continues it leaves it so.
            console.warn(
                f"{name} stays frozen, as it was in the adapter, though {len(ids)} token(s) look untrained "
                f"in it, such as {describe_tokens(ids, source)}. peft.modules_to_save trains it."
            )
            ids = set()
        if name not in model.frozen:
            new_end_tokens = set(data.tokenizer_changes.stop_token_ids) - source.stop_token_ids
            found[name] = ids | new_end_tokens if name == head else ids
        elif ids and not may_resume:
            raise NemoLiteError(
                f"The rows train {len(ids)} token(s) that look untrained in {name}, such as "
                f"{describe_tokens(ids, source)}, so the model could not learn them. "
                "Take that tensor out of model.freeze."
            )
    return found


def describe_tokens(ids: set[int], source: ModelSource) -> str:
    shown = sorted(ids)[:_TOKENS_SHOWN]
    texts = load_tokenizer(source).convert_ids_to_tokens(shown) if has_tokenizer(source) else shown
    return ", ".join(map(repr, texts))


def _untrained(matrix: Tensor, ids: set[int], source: ModelSource) -> set[int]:
    """A token looks untrained if its row is near zero, near the mean row, or near another added token's.

    New rows are often initialised to zero or to the mean. Tokens that never occur in pre-training all get
    the same gradient, so their rows end up close together.
    """
    sample = matrix[:: max(len(matrix) // _ROWS_AT_ONCE, 1)].float()
    mean = sample.mean(0)
    limit = _NEAR * (sample - mean).norm(dim=1).median()
    added = [token["id"] for token in source.side_json("tokenizer.json").get("added_tokens", [])]
    others = torch.tensor([id_ for id_ in added if id_ < len(matrix)], dtype=torch.long)
    landmarks = torch.cat([matrix[others].float(), torch.stack([mean, torch.zeros_like(mean)])])
    found = set()
    for part in torch.tensor(sorted(ids), dtype=torch.long).split(_ROWS_AT_ONCE):
        is_near = torch.cdist(matrix[part].float(), landmarks) < limit
        is_near[:, :-2] &= (part[:, None] != others) & torch.isin(part, others)[:, None]
        found.update(part[is_near.any(1)].tolist())
    return found
