"""A step's loss and gradients from transformers in fp32, one unpadded sequence at a time."""

from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from nemo_lite.data.example import Example
from nemo_lite.families.table import EMBEDDING, LM_HEAD, SCORE
from nemo_lite.hf.weights import InitialWeights
from nemo_lite.tasks import Scored
from nemo_lite.training.prepared_run import PreparedRun


class _Model:
    def __init__(
        self, prepared: PreparedRun, weights: InitialWeights, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.prepared, self.device = prepared, device
        # Rounded as the run rounds them, so that only the arithmetic differs.
        self.tensors = {name: weights.read(name).to(device, dtype).float() for name in weights.table}
        config = transformers.AutoConfig.from_pretrained(prepared.source.folder, trust_remote_code=False)
        with torch.device("meta"):
            self.trunk: Any = transformers.AutoModel.from_config(config, dtype=torch.float32).eval()
        self.trunk.rotary_emb = type(self.trunk.rotary_emb)(config).to(device)

    def outputs(self, example: Example) -> Tensor:
        """[sequences, width], as `Scored.outputs` holds them."""
        weights, rows = self._merged(), []
        trunk = {
            name.removeprefix("model."): value for name, value in weights.items() if name.startswith("model.")
        }
        shortest = min(int(sequence.is_target.sum()) for sequence in example.sequences)
        for sequence in example.sequences:
            tokens = torch.tensor(sequence.tokens, dtype=torch.long, device=self.device)
            result = torch.func.functional_call(self.trunk, trunk, (tokens[None],), {"use_cache": False})
            hidden = result.last_hidden_state[0]
            if SCORE in weights:
                rows.append(weights[SCORE] @ hidden[-1])
                continue
            output_layer = weights.get(LM_HEAD, weights[EMBEDDING])
            targets = np.flatnonzero(sequence.is_target)
            parts = [targets[:shortest], targets[shortest:]]
            if self.prepared.task.needs_prompt:
                parts.append(np.arange(1, example.prompt_length if not rows else 0))
            rows.append(torch.stack([_log_prob_sum(hidden, output_layer, tokens, part) for part in parts]))
        return torch.stack(rows)

    @torch.no_grad()
    def score(self, examples: list[Example]) -> Tensor:
        return torch.stack([self.outputs(example) for example in examples])

    def _merged(self) -> dict[str, Tensor]:
        peft = self.prepared.settings.peft
        weights = {name: value for name, value in self.tensors.items() if ".lora_" not in name}
        for name in filter(lambda name: ".lora_A." in name, self.tensors):
            update = self.tensors[name.replace("lora_A", "lora_B")] @ self.tensors[name]
            base = name.replace(".lora_A", "")
            weights[base] = weights[base] + peft.alpha / peft.rank * update
        return weights


def _log_prob_sum(hidden: Tensor, output_layer: Tensor, tokens: Tensor, positions: np.ndarray) -> Tensor:
    index = torch.from_numpy(positions).to(hidden.device)
    log_probs = (hidden[index - 1] @ output_layer.T).log_softmax(-1)
    return log_probs.gather(1, tokens[index, None]).double().sum().float()


def expected_step(
    prepared: PreparedRun, policy_weights: InitialWeights, device: torch.device, dtype: torch.dtype
) -> tuple[float, dict[str, Tensor]]:
    task, examples = (
        prepared.task.to(device),
        [prepared.data.train[row] for row in prepared.order.batch(0).tolist()],
    )
    joined = task.extra_rows(examples, prepared.data.max_length)
    reference = joined_reference = kl = None
    if task.needs_reference:
        initial = _Model(prepared, prepared.weights, device, dtype)
        reference, joined_reference = initial.score(examples), initial.score(joined) if joined else None
        del initial
    policy = _Model(prepared, policy_weights, device, dtype)
    if task.needs_kl:
        kl = torch.zeros(len(examples), device=device)
        if joined_reference is not None:
            kl += (policy.score(joined) - joined_reference).sum((1, 2)).mean().clamp(min=0)
    counts = torch.tensor(
        [[int(s.is_target.sum()) for s in row.sequences] for row in examples], device=device
    )
    labels = torch.tensor(np.stack([row.label for row in examples]), device=device)
    prompts = torch.tensor([max(row.prompt_length - 1.0, 0) for row in examples], device=device)
    scored = Scored(policy.score(examples).requires_grad_(), reference, counts.float(), labels, kl, prompts)
    loss = task.loss(scored, scored.totals)

    # The loss sees the whole batch at once; its gradient then goes back through one row at a time.
    (output_grads,) = torch.autograd.grad(loss, scored.outputs)
    trained = {name: policy.tensors[name].requires_grad_() for name in prepared.trained}
    for example, output_grad in zip(examples, output_grads, strict=True):
        policy.outputs(example).backward(output_grad)
    task.cpu()
    return loss.item(), {name: tensor.grad.cpu() for name, tensor in trained.items()}  # type: ignore[union-attr]
