"""How long a step takes on H100s, from its arithmetic, its memory traffic, the host's work and the links."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nemo_lite.backends.runtime import Runtime
from nemo_lite.batching.micro_batch import FEW_KEYS
from nemo_lite.batching.packing import Packing
from nemo_lite.commands.plan.links import Links
from nemo_lite.config.schema import ModelSettings
from nemo_lite.families.layers import Experts
from nemo_lite.generation.pages import SHARE_FOR_THE_CACHE
from nemo_lite.parallel.layout import Layout
from nemo_lite.training.prepared_run import PreparedRun

# These are fitted to the figures of docs/performance.md, and the tests hold them to those.
FLOPS = {"bf16": 690e12, "fp8": 1080e12, "fp32": 50e12, "experts": 540e12, "triton": 280e12, "cudnn": 370e12}
# The bytes that kernels move for a layer's value, for a value sent to an expert, and for a weight's gradient.
BYTES = {"value": 8.5, "row": 10.0, "gradient": 3.0}
# The host's seconds to launch a layer's forward pass, and what experts, adapters and each split add to them.
HOST = {"layer": 5.5e-4, "experts": 9e-4, "lora": 8e-4, "tp": 8e-4, "gtp": 8e-4, "ep": 4e-4}
_PIPELINE_DELAY = 1.05  # A guess: stages also wait for each other where their micro-batches are not alike.
_MEMORY_SPEED, _HOST_LINK_SPEED = 2.8e12, 30e9  # bytes a second
_STEPS_SAMPLED = 8


@dataclass(frozen=True)
class _Layer:
    """A model's average layer. The first two are counts of weights."""

    dense: float
    experts: float
    chosen_share: float  # Of the experts, for one token.
    sparse_share: float  # Of the layers, those that have experts.
    values: float  # What its linear layers read and write for one token.
    rows: float  # The values that one token sends to its experts.
    keys: float  # The values of one token's keys and values.
    chosen: int  # How many experts a token takes.

    @classmethod
    def of(cls, run: PreparedRun) -> "_Layer":
        model, sizes = run.architecture, run.model.parameter_sizes
        weights = [(run.model.table[name], size.whole) for name, size in sizes.items()]
        dense, routed = (
            sum(size for row, size in weights if row.target and (row.expert is None) == is_dense)
            / model.depth
            for is_dense in (True, False)
        )
        widths = (
            sum(each.attention.projections.values()) + 3 * each.mlp.active_width for each in model.layers
        )
        sparse = sum(isinstance(each.mlp, Experts) for each in model.layers) / model.depth
        chosen, count = (model.experts.chosen, model.experts.count) if model.experts else (0, 1)
        keys = (
            sum(each.kv_heads * (each.head_dim + each.value_dim) for each in model.attentions) / model.depth
        )
        values = sum(widths) / model.depth + 5 * model.hidden_size
        return cls(
            dense, routed, chosen / count, sparse, values, sparse * chosen * model.hidden_size, keys, chosen
        )


@dataclass(frozen=True)
class Load:
    """What the busiest data rank does in one step."""

    tokens: float
    micro_batches: int
    share: float  # Of the step's targets and of its attention.


class Speed:
    """Answers that the model has yet to write are taken to be as long as they may be."""

    def __init__(self, run: PreparedRun, runtime: Runtime, links: Links, steps: int) -> None:
        self._run, self._runtime, self._links, self.layer = run, runtime, links, _Layer.of(run)
        train, settings = run.data.train, run.settings
        self._steps = [
            (train.lengths[rows], train.prompt_lengths[rows], train.target_counts[rows].sum())
            for rows in run.order.batches(min(steps, _STEPS_SAMPLED))
        ]
        if settings.task.generates:
            written, samples = settings.generate.max_new_tokens, settings.generate.samples
            self._steps = [
                (np.repeat(prompts[:, None] + written, samples, 1), prompts, len(prompts) * samples * written)
                for _, prompts, _ in self._steps
            ]
        self._lengths = np.concatenate([lengths.flatten() for lengths, *_ in self._steps]).astype(float)
        # Those of an average step, as `tokens_per_s` counts them.
        self.tokens = self._lengths.sum() / len(self._steps)
        self._targets = 0 if run.task.has_head else np.mean([targets for *_, targets in self._steps])
        # The reference scores a known row once in the whole run, and a new one in each step.
        task, first_epoch = run.task, min(run.order.steps_per_epoch / steps, 1)
        self._scorings = task.needs_kl + task.needs_reference * (1 + task.needs_kl) * first_epoch
        self._scorings += task.needs_token_reference + bool(settings.model.router_aux_loss_coef)
        self._teacher = run.teacher and Speed(run.teacher, runtime, links, steps)
        self._is_lora, self._trained = settings.peft.is_lora, run.model.updated_values()

    def loads(self, packing: Packing) -> list[Load]:
        loads = []
        for lengths, prompts, _ in self._steps[: max(2048 // len(self._steps[0][0]), 1)]:
            if self._run.settings.task.generates:  # A group's samples may go to several micro-batches.
                sizes = np.repeat(packing.row_tokens(lengths, prompts) // lengths.shape[1], lengths.shape[1])
            else:
                sizes = packing.row_tokens(lengths, prompts)
            dealt = packing.deal(sizes)
            most = max(sum(packing.micro_batch_tokens(sizes[rows]) for rows in rank) for rank in dealt)
            scale = self.tokens / lengths.sum()  # This evens out the sampled steps.
            loads.append(Load(most * scale, len(dealt[0]), most / sizes.sum()))
        return loads

    def even_load(self, layout: Layout, budget: float) -> Load:
        """A quick guess, which deals no rows."""
        tokens = max(self.tokens / layout.data_ranks, self._lengths.mean())
        count = max(
            tokens / max(budget, self._lengths.mean()), layout.micro_batch_multiple / layout.data_ranks
        )
        return Load(tokens, math.ceil(count), tokens / self.tokens)

    def seconds(self, layout: Layout, load: Load, model: ModelSettings, free: float) -> float:
        """One step. `model` says what is recomputed, and a GPU has `free` bytes between two steps."""
        layers = math.ceil(self._run.architecture.depth / layout.pp)
        again = 0.7 if model.recompute == "selective" else model.recomputed_layers(layers) / layers
        total = self._passes(layout, load, again) + self._scorings * self._passes(layout, load, None)
        total += self._teacher._passes(layout, load, None) if self._teacher else 0
        return total + self._update(layout) + self._generation(layout, free)

    def _passes(self, layout: Layout, load: Load, recomputed: float | None) -> float:
        """All micro-batches. With None for the share that is recomputed, they only go forward."""
        model, count = self._run.architecture, load.micro_batches
        tokens, trains = load.tokens / count / (layout.tp * layout.cp), recomputed is not None
        layer = self._layer(layout, tokens, load.share / count, recomputed)
        # Only SFT makes the logits' gradient in the same pass as the logits.
        products = (3 - self._is_lora + (self._run.settings.task.name != "sft")) if trains else 1
        logits = self._targets * load.share / count / (layout.tp * layout.cp) * model.vocab_size
        head = logits * (2 * model.hidden_size * products / self._flops(False) + 6 / _MEMORY_SPEED)
        vocabulary = model.vocab_size * model.hidden_size / layout.tp
        head += self._links.gather(layout, "gtp", vocabulary * (12 if trains and not self._is_lora else 4))
        stage = max(math.ceil(model.depth / layout.pp) * layer, model.depth // layout.pp * layer + head)
        stage += (1 + trains) * layout.vpp * self._links.send(layout, tokens * model.hidden_size * 2)
        return stage * count / (1 - layout.idle_share(count)) * (_PIPELINE_DELAY if layout.pp > 1 else 1)

    def _layer(self, layout: Layout, tokens: float, share: float, recomputed: float | None) -> float:
        """One micro-batch, of which a GPU does the work of `tokens` tokens."""
        layer, links, is_lora = self.layer, self._links, self._is_lora
        forward, backward = 1 + (recomputed or 0), recomputed is not None
        held = layer.dense / layout.tp + layer.experts / layout.expert_ranks
        gathers = layout.gathers_for_experts(layer.chosen)
        # Experts whose result is not needed again, or was not kept, repeat only their first product.
        expert_passes = 1 + backward * (2 - is_lora + 2 / 3 * (1 if gathers else recomputed or 0))
        experts = 2 * tokens * layer.experts * layer.chosen_share / self._expert_flops
        device = 2 * tokens * layer.dense / self._flops(True) * (forward + backward * (2 - is_lora))
        device += experts * expert_passes
        sent = layer.rows * (1 if gathers else layout.expert_tp * (1 + (layout.expert_ranks > 1)))
        moved = tokens * (layer.values * BYTES["value"] + sent * BYTES["row"]) / 3
        others = moved * (1 + 0.5 * is_lora) / _MEMORY_SPEED + self._attention(layout) * share
        device += others * (forward + 2 * backward)
        device += backward * (not is_lora) * held * BYTES["gradient"] / _MEMORY_SPEED
        sends = layer.sparse_share * (layout.expert_ranks > 1)
        host = HOST["layer"] + HOST["lora"] * is_lora + HOST["tp"] * (layout.tp > 1)
        host += HOST["gtp"] * (layout.gtp > 1)
        host += HOST["experts"] * layer.sparse_share + HOST["ep"] * sends
        host *= (forward + 2 * backward) * (1.5 if self._runtime.precision == "fp8" else 1)
        # The host runs ahead of the device, except where it must wait for each layer's counts of rows.
        power = 2 if sends and not gathers else 6
        seconds = (device**power + host**power) ** (1 / power)

        hidden = tokens * layout.tp * self._run.architecture.hidden_size * 2
        seconds += links.gather(layout, "tp", hidden) * 4 * (forward + backward)
        seconds += links.gather(layout, "cp", tokens * layout.cp * layer.keys * 2) * (forward + backward)
        if gathers:  # The backward pass hides about two of its three exchanges.
            arriving = hidden / layout.tp * layout.expert_ranks
            seconds += links.gather(layout, "experts", arriving) * layer.sparse_share * (2 + backward)
        else:
            rows = tokens * layer.rows * layout.expert_tp * 2
            seconds += links.exchange(layout, rows) * 2 * (forward + backward)
        # GTP gathers the next weight meanwhile, unless layers are recomputed or quantized.
        weights = self._gathering_weights(layout) * (forward + backward * (2 - is_lora))
        is_ahead = not recomputed and not self._run.settings.model.quantize
        return max(seconds, weights) + 0.1 * weights if is_ahead else seconds + weights

    def _gathering_weights(self, layout: Layout) -> float:
        return self._links.gather(layout, "gtp", self.layer.dense / layout.tp * 2)

    def _attention(self, layout: Layout) -> float:
        """The forward pass of the average layer, over all of a step's rows."""
        lengths, flops = self._lengths, self._attention_flops
        rate = FLOPS["cudnn" if (lengths @ lengths) / lengths.sum() > FEW_KEYS else "triton"]
        return flops / (layout.tp * layout.cp) / (rate if self._runtime.has_kernels else FLOPS["fp32"])

    @cached_property
    def _attention_flops(self) -> float:
        model, lengths = self._run.architecture, self._lengths
        pairs = {
            window: (lengths**2 - (lengths - (window or np.inf)).clip(0) ** 2).sum() / 2
            for window in set(model.windows)
        }
        total = sum(
            2 * each.heads * (each.head_dim + each.value_dim) * pairs[each.scores.window]
            for each in model.attentions
        )
        return total / len(self._steps) / model.depth

    def _flops(self, is_in_layer: bool) -> float:
        precision = self._runtime.precision
        return FLOPS["bf16" if precision == "fp8" and not is_in_layer else precision]

    @property
    def _expert_flops(self) -> float:
        return min(FLOPS["experts"], self._flops(False))

    def _update(self, layout: Layout) -> float:
        """Summing the fp32 gradients, Adam, and gathering the new weights."""
        weights = self.layer.dense + self.layer.experts
        experts = self._trained * self.layer.experts / weights * (layout.expert_ranks > 1) / layout.pp
        dense = (self._trained / layout.pp - experts) / (layout.tp * layout.gtp)
        experts /= layout.expert_ranks
        links = self._links.gather(layout, "dp_cp", dense * 6)
        links += self._links.gather(layout, "expert_dp", experts * 6)
        parallel = self._run.settings.parallel
        links *= 1 - 0.3 * (parallel.overlap_grad_reduce + parallel.overlaps_gather)
        shard, optim = self._trained / layout.world_size, self._run.settings.optim
        state = shard * optim.state_bytes(self._runtime.dtype.itemsize)
        adam = state / _HOST_LINK_SPEED if self._runtime.offloads(optim) else 2 * state / _MEMORY_SPEED
        return links + adam + (12 * shard + 4 * (dense + experts)) / _MEMORY_SPEED

    def _generation(self, layout: Layout, free: float) -> float:
        """Each new token reads all weights and the cache. Only a model on one GPU is free of the host."""
        settings, model, layer = self._run.settings, self._run.architecture, self.layer
        if not settings.task.generates:
            return 0.0
        copies = layout.data_ranks * layout.cp
        cache = sum(math.prod(each.cache_shapes(1, layout.tp)[0][0]) for each in model.attentions)
        cache *= 2 * self.tokens / copies / model.depth  # The bytes of one layer, once all are written.
        # Answers for which the cache has no room wait for a later round.
        rounds = max(cache * model.depth / layout.pp / (SHARE_FOR_THE_CACHE * free), 1)
        read = 2 * (layer.dense / layout.tp + layer.experts / layout.expert_ranks) + cache / rounds / 2
        is_split = layout.world_size > copies or layout.gtp * layout.expert_ranks > 1
        host = is_split * (HOST["layer"] + HOST["experts"] * layer.sparse_share + HOST["tp"])
        each = max(read / _MEMORY_SPEED, host, self._gathering_weights(layout))
        return rounds * settings.generate.max_new_tokens * model.depth * each
