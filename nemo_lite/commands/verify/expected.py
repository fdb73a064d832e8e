"""A step's loss and gradients from transformers, one unpadded sequence at a time."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from nemo_lite.batching.targets import HEAD, PROMPT, TAIL, Targets
from nemo_lite.commands.verify.answers import first_examples
from nemo_lite.commands.verify.rounding import fuse_attention_with_sinks, round_linears_to_fp8
from nemo_lite.data.example import Example
from nemo_lite.families.table import SCORE
from nemo_lite.families.trained import split_key
from nemo_lite.hf import nf4
from nemo_lite.hf.any_model.ropes import DynamicRopes
from nemo_lite.hf.any_model.skeleton import build_skeleton, exact_kernels, language_head, read_config
from nemo_lite.hf.plain_torch import plain_delta_rules
from nemo_lite.hf.weights import InitialWeights
from nemo_lite.tasks import Scored
from nemo_lite.tasks.grpo import REFERENCE, with_log_probs
from nemo_lite.training.prepared_run import PreparedRun


@dataclass(frozen=True)
class Expected:
    loss: float
    gradients: dict[str, Tensor]
    choices: list[Tensor]  # For each layer with experts, those that each of the step's tokens chose.
    readings: Tensor  # All that the loss reads of the model: see `_Model.read`.
    slopes: Tensor  # The loss's gradient for each of those numbers.


class _Model:
    """transformers' own language model. It converts tensors from their stored names, and gradients back."""

    def __init__(
        self,
        prepared: PreparedRun,
        weights: InitialWeights,
        device: torch.device,
        dtype: torch.dtype,
        arithmetic: str,
        teacher: "_Model | None" = None,
    ) -> None:
        """The weights are rounded to `dtype`, and the model computes in the precision `arithmetic`."""
        self.prepared, self.device, self.dtype, self.weights = prepared, device, dtype, weights
        self._teacher, trained = teacher, prepared.model
        self.factors = {
            row.name: [self._read(each.name).requires_grad_() for each in trained.factors(row)]
            for row in trained.adapted
        }
        with torch.no_grad():
            tensors = {name: self._read(name) + self._update(name) for name in trained.base}
        self.score_weight = tensors.pop(SCORE).requires_grad_() if SCORE in tensors else None
        architecture, skeleton = trained.architecture, build_skeleton(prepared.source)
        if not architecture.tied:  # A model with a head never runs the language head.
            tensors.setdefault(
                architecture.lm_head, torch.zeros_like(language_head(skeleton).weight, device=device)
            )
        options = exact_kernels(prepared.source, in_bf16_on_a_gpu=False)
        with quiet_transformers():
            self.module: Any = type(skeleton).from_pretrained(
                None,
                config=read_config(prepared.source),
                state_dict=tensors,
                dtype=torch.float32 if arithmetic == "fp32" else torch.bfloat16,
                **options,
            )
        self.module.to(device).eval()
        if arithmetic != "fp32":
            fuse_attention_with_sinks(self.module)
        if arithmetic == "fp8":
            round_linears_to_fp8(
                self.module, {row.target for row in trained.base.values() if row.is_dense_linear}
            )
        self._sums: dict[Tensor, Tensor] = {}
        for parameter in self.module.parameters():
            parameter.register_post_accumulate_grad_hook(self._add_in_fp32)
        self._ropes = DynamicRopes(self.module)
        self.choices: dict[Any, list[Tensor]] = defaultdict(list)
        self._routed: list[Tensor] = []
        for name, part in self.module.named_modules():
            if name.endswith(".experts"):
                part.register_forward_pre_hook(self._note_choices)
            if name.endswith("block_sparse_moe.router"):
                part.register_forward_hook(self._note_granites_logits)

    def _add_in_fp32(self, parameter: Any) -> None:
        """Adding up the rows in bf16 would be an error that one batch of all rows does not have."""
        grad, parameter.grad = parameter.grad.float(), None
        self._sums[parameter] = self._sums[parameter].add_(grad) if parameter in self._sums else grad

    def _note_granites_logits(self, _router: Any, _inputs: Any, results: tuple[Tensor, ...]) -> None:
        """transformers 5.17 leaves them out of the model's output. Its router gives them last, not first."""
        self._routed.append(results[0] if results[0].is_floating_point() else results[-1])

    def _note_choices(self, experts: Any, inputs: tuple[Any, ...]) -> None:
        if len(inputs) > 1 and not inputs[1].is_floating_point():
            self.choices[experts].append(inputs[1])

    def _read(self, name: str) -> Tensor:
        """Rounded as the run rounds it, so that only the arithmetic differs."""
        dtype = torch.float32 if self.weights.table[name].is_fixed else self.dtype
        values = self.weights.read(name)
        if self.prepared.settings.model.quantize and self.weights.table[name].is_projection:
            values = nf4.round_trip(values, self.weights.table[name].is_transposed)
        return values.to(self.device, dtype).float()

    def _update(self, name: str) -> Any:
        if name not in self.factors:
            return 0
        (a, b), peft = self.factors[name], self.prepared.settings.peft
        update = peft.alpha / peft.rank * (b @ a)
        return update.mT if self.weights.table[name].is_transposed else update

    def read(self, example: Example) -> tuple[Tensor, Tensor]:
        """The targets' log-probabilities or divergences, or for a head the last hidden states, flattened.

        The second result is the routers' logits [layers, tokens, experts].
        """
        readings, router_logits = [], []
        options = {"use_cache": False} | ({"output_router_logits": True} if self._has_balance_loss else {})
        targets = self._targets(example)
        for number, sequence in enumerate(example.sequences):
            tokens = torch.tensor(sequence.tokens, dtype=torch.long, device=self.device)
            self._ropes.forget()
            self._routed.clear()
            if self.score_weight is not None:
                result = self._run(self.module.base_model, tokens, **options)
                readings.append(result.last_hidden_state[0, -1].float())
            else:
                sources = targets.sources[targets.sequences == number]
                result, logits = self._logits(tokens, sources, **options)
                readings.append(self._reading(logits, tokens, sources))
            router_logits.append(
                torch.stack(self._routed or result.router_logits).float()
                if self._has_balance_loss
                else torch.zeros(0, len(tokens), 0)
            )
        return torch.cat(readings), torch.cat(router_logits, 1)

    def _logits(self, tokens: Tensor, sources: Tensor, **options: Any) -> tuple[Any, Tensor]:
        result = self._run(self.module, tokens, logits_to_keep=sources, **options)
        logits = result.logits[0].float()
        # A model may not know `logits_to_keep`.
        return result, logits[sources] if len(logits) == len(tokens) else logits

    def _reading(self, logits: Tensor, tokens: Tensor, sources: Tensor) -> Tensor:
        task = self.prepared.task
        if (teacher := self._teacher) is None:
            return (
                (logits / task.terms.temperature).log_softmax(-1).gather(1, tokens[sources + 1, None])[:, 0]
            )
        with torch.no_grad():
            teacher._ropes.forget()
            known = tokens.clamp(max=teacher.prepared.architecture.vocab_size - 1)
            _, theirs = teacher._logits(known, sources, use_cache=False)
        return task.get_submodule("token_loss")(logits, theirs)

    def outputs(self, example: Example, readings: Tensor) -> Tensor:
        """The row's part of `Scored.outputs`."""
        count = len(example.sequences)
        if self.score_weight is not None:
            return readings.view(count, -1) @ self.score_weight.T
        targets = self._targets(example)
        terms = self.prepared.task.terms.of(readings, torch.zeros_like(readings), targets).double()
        return torch.stack([terms[targets.sequences == number].sum(0) for number in range(count)]).float()

    def target_weight(self, example: Example) -> Tensor:
        targets = self._targets(example)
        return targets.weights[(targets.sequences == 0) & (targets.parts != PROMPT)].sum()

    def _targets(self, example: Example) -> Targets:
        """They are listed anew here, so that a fault in the batching cannot be on both sides of the check."""
        shortest = min(int(sequence.is_target.sum()) for sequence in example.sequences)
        prompt = range(1, example.prompt_length) if self.prepared.task.terms.reads_prompt else ()
        lines = [(place - 1, example.sequences[0].tokens[place], 0, PROMPT, 1.0) for place in prompt]
        for number, sequence in enumerate(example.sequences):
            for count, place in enumerate(np.flatnonzero(sequence.is_target).tolist()):
                weight = float(sequence.token_weights[place])
                lines.append(
                    (place - 1, sequence.tokens[place], number, HEAD if count < shortest else TAIL, weight)
                )
        *whole_numbers, weights = torch.tensor(lines, dtype=torch.float64, device=self.device).view(-1, 5).T
        values = example.sequences[0].values
        travelling = weights[:, None][:, :0] if values is None else torch.tensor(values, device=self.device)
        sources, tokens, numbers, parts = (column.long() for column in whole_numbers)
        return Targets(sources, tokens, numbers, parts, weights.float(), sources, travelling)

    def _run(self, part: Any, tokens: Tensor, **options: Any) -> Any:
        with plain_delta_rules(self.module):
            return part(tokens[None], **options)

    @property
    def _has_balance_loss(self) -> bool:
        return bool(self.prepared.settings.model.router_aux_loss_coef)

    @torch.no_grad()
    def score(self, examples: list[Example]) -> Tensor:
        return torch.stack([self.outputs(example, self.read(example)[0]) for example in examples])

    def gradients(self) -> dict[str, Tensor]:
        """By the stored names. A factor's follows from that of the weight which it was merged into."""
        parameters = self.module.named_parameters(remove_duplicate=False)
        grads = {
            name: self._sums[each] if each in self._sums else torch.zeros_like(each, dtype=torch.float32)
            for name, each in parameters
        }
        grads |= revert_weight_conversion(self.module, dict(grads))
        # Some files, such as GPT-2's, leave out the name of the model's body.
        prefix = f"{self.module.base_model_prefix}."
        grads = {name.removeprefix(prefix): grad for name, grad in grads.items()} | grads
        for name, row in self.prepared.model.base.items():
            # transformers transposes some weights only to load them.
            if name in grads and grads[name].shape != row.shape:
                grads[name] = grads[name].mT
        if self.score_weight is not None:
            grads[SCORE] = self.score_weight.grad
        for row in self.prepared.model.adapted:
            found = torch.autograd.grad(self._update(row.name), self.factors[row.name], grads[row.name])
            grads |= {
                factor.name: grad
                for factor, grad in zip(self.prepared.model.factors(row), found, strict=True)
            }
        parts = {key: split_key(key) for key in self.prepared.trained if key in self.prepared.model.updated}
        return {
            key: grads[name][rows].to("cpu", copy=True).contiguous() for key, (name, rows) in parts.items()
        }


def expected_step(
    prepared: PreparedRun,
    policy_weights: InitialWeights,
    device: torch.device,
    dtype: torch.dtype,
    arithmetic: str,
) -> Expected:
    task = prepared.task.to(device)
    examples, teacher = first_examples(prepared), None
    joined = task.extra_rows(examples, prepared.data.max_length)
    reference = joined_reference = kl = None
    if task.needs_reference or task.needs_token_reference:
        initial = _Model(prepared, prepared.reference_weights or prepared.weights, device, dtype, arithmetic)
        if task.needs_reference:
            reference, joined_reference = initial.score(examples), initial.score(joined) if joined else None
        else:
            log_probs = torch.cat([initial.read(example)[0].detach() for example in examples])
            examples = with_log_probs(examples, REFERENCE, log_probs)
        del initial
    if prepared.teacher is not None:
        its_arithmetic = "bf16" if arithmetic == "fp8" else arithmetic
        teacher = _Model(prepared.teacher, prepared.teacher.weights, device, dtype, its_arithmetic)
    policy = _Model(prepared, policy_weights, device, dtype, arithmetic, teacher)
    with torch.no_grad():
        results = [policy.read(example) for example in examples]
    choices = [torch.cat(each).cpu() for each in policy.choices.values()]
    if task.needs_kl:
        kl = torch.zeros(len(examples), device=device)
        if joined_reference is not None:
            kl += (policy.score(joined) - joined_reference).sum((1, 2)).mean().clamp(min=0)
    counts = torch.tensor(
        [[int(s.is_target.sum()) for s in row.sequences] for row in examples], device=device
    )
    labels = torch.tensor(np.stack([row.label for row in examples]), device=device)
    prompts = torch.tensor([max(row.prompt_length - 1.0, 0) for row in examples], device=device)
    readings, router_logits = (
        [each.requires_grad_() for each in column] for column in zip(*results, strict=True)
    )
    outputs = torch.stack(list(map(policy.outputs, examples, readings)))
    weights = torch.stack([policy.target_weight(example) for example in examples])
    scored = Scored(outputs, reference, counts.float(), labels, kl, prompts, weights)
    loss = task.loss(scored, scored.totals)
    if (coefficient := prepared.settings.model.router_aux_loss_coef) and (
        experts := prepared.architecture.experts
    ):
        balance_loss = sys.modules[type(policy.module).__module__].load_balancing_loss_func
        loss = loss + coefficient * balance_loss(
            torch.cat(router_logits, 1).unbind(), experts.count, experts.chosen
        )

    # The loss sees the whole batch at once. Its gradient then goes back through one row at a time.
    loss.backward()
    for example, leaves in zip(examples, results, strict=True):
        pairs = zip(policy.read(example), leaves, strict=True)
        sum((result * leaf.grad).sum() for result, leaf in pairs if leaf.grad is not None).backward()  # type: ignore[union-attr]
    task.cpu()
    slopes = torch.cat([each.grad for each in readings]).cpu()
    return Expected(loss.item(), policy.gradients(), choices, torch.cat(readings).detach().cpu(), slopes)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """It would report that a vision encoder's weights, which text never meets, are missing."""
    had_bar, verbosity = transformers.logging.is_progress_bar_enabled(), transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        if had_bar:
            transformers.logging.enable_progress_bar()
