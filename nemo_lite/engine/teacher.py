"""The teacher of a distillation: a frozen engine that hands the student its last hidden states."""

from dataclasses import replace
from typing import Any

from nemo_lite.backends import torch_divergence
from nemo_lite.batching.step import Step
from nemo_lite.engine.engine import Engine
from nemo_lite.model.divergence import Divergence
from nemo_lite.model.log_probs import LocalWeight


class Teacher:
    def __init__(self, engine: Engine, student: Engine, beta: float, temperature: float) -> None:
        self.engine, self._beta = engine, beta
        self._kernels: Any = torch_divergence
        if student.runtime.has_kernels:
            from nemo_lite.backends.kernels import divergence

            self._kernels = divergence
        self._head = None if engine.network.output_weight is None else self._head_like(student, temperature)

    def _head_like(self, student: Engine, temperature: float) -> LocalWeight:
        """The teacher's output layer, with the rows that this rank has of the student's."""
        network = self.engine.network
        with self.engine.megatron_running():
            head = LocalWeight(network.output_weight, replace(network.output_layer, temperature=temperature))
        width = len(student.network.output_weight) * student.groups.layout.gtp
        first = head.tp_group.rank() * width
        if len(head.weight) != width and head.tp_group.size() > 1:
            head.weight = head.of_all_ranks(head.weight).flatten(0, 1)[first:][:width].clone()
        head.weight, head.bias = head.weight[:width], None if head.bias is None else head.bias.data[:width]
        shared = min(network.output_layer.size, student.network.output_layer.size)
        head.real = min(max(shared - first, 0), width)
        return head

    def annotated(self, step: Step) -> Step:
        """The step, with the teacher's outputs in each micro-batch."""
        # A student with more padding rows than the teacher has may have drawn one of them.
        last = self.engine.model.architecture.vocab_size - 1
        batches = [replace(each, tokens=each.tokens.clamp(max=last)) for each in step.micro_batches]
        hidden = self.engine.hidden_states(replace(step, micro_batches=batches))
        if (head := self._head) is None:
            return step
        batches = [
            replace(batch, teacher=Divergence(states, head, self._beta, self._kernels))
            for batch, states in zip(step.micro_batches, hidden, strict=True)
        ]
        return replace(step, micro_batches=batches)
