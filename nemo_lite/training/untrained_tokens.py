"""A base model often has tokens that its pre-training never saw, and a frozen embedding cannot learn them."""

import torch
from torch import Tensor

from nemo_lite.data.prepare import PreparedData
from nemo_lite.families.trained import TrainedModel
from nemo_lite.hf.source import ModelSource
from nemo_lite.hf.tokenizer import has_tokenizer, load_tokenizer
from nemo_lite.hf.weights import InitialWeights
from nemo_lite.support import console

_NEAR = 0.1  # This is a share of the usual distance between a row and the mean row.
_ROWS_AT_ONCE = 4096
_TOKENS_SHOWN = 5


def warn_of_untrained_tokens(
    model: TrainedModel, weights: InitialWeights, source: ModelSource, data: PreparedData
) -> None:
    names = model.architecture.embedding, model.architecture.lm_head
    frozen = [name for name in names if name in model.base and name not in model.updated]
    if not frozen or model.head_size is not None or source.is_random:
        return
    targets = torch.tensor(sorted(set(data.train.target_tokens().tolist()) - set(model.new_token_ids)))
    added = [token["id"] for token in source.side_json("tokenizer.json").get("added_tokens", [])]
    found = (_untrained(weights.read(name), targets.long(), added) for name in frozen)
    if not (ids := sorted({id_ for each in found for id_ in each})):
        return
    shown = ids[:_TOKENS_SHOWN]
    texts = load_tokenizer(source).convert_ids_to_tokens(shown) if has_tokenizer(source) else shown
    remedy = (
        "Take it out of model.freeze."
        if model.frozen.issuperset(frozen)
        else "Set peft.modules_to_save=[embed_tokens,lm_head]."
    )
    console.warn(
        f"The rows train {len(ids)} token(s) whose embedding looks untrained and is frozen, such as "
        f"{', '.join(map(repr, texts))}. The model may never learn to write them. {remedy}"
    )


def _untrained(matrix: Tensor, ids: Tensor, added: list[int]) -> list[int]:
    """Such a row is near zero, or near the mean that it was set to, or near another added token's.

    The last happens because all tokens that never occur get the same gradient.
    """
    sample = matrix[:: max(len(matrix) // _ROWS_AT_ONCE, 1)].float()
    mean = sample.mean(0)
    limit = _NEAR * (sample - mean).norm(dim=1).median()
    others = torch.tensor([id_ for id_ in added if id_ < len(matrix)], dtype=torch.long)
    landmarks = torch.cat([matrix[others].float(), torch.stack([mean, torch.zeros_like(mean)])])
    found = []
    for part in ids.split(_ROWS_AT_ONCE):
        is_near = torch.cdist(matrix[part].float(), landmarks) < limit
        is_near[:, :-2] &= (part[:, None] != others) & torch.isin(part, others)[:, None]
        found += part[is_near.any(1)].tolist()
    return found
