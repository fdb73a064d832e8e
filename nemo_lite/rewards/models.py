"""A reward model. It reads a prompt and its completion as `predict` would, under its own chat template."""

import datetime
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from nemo_lite.batching.packing import Packing
from nemo_lite.batching.step import StepBuilder
from nemo_lite.config.conf_folder import packaged
from nemo_lite.config.rewards import RewardEntry
from nemo_lite.config.schema import (
    ModelSettings,
    ParallelSettings,
    PeftSettings,
    PrecisionSettings,
    Settings,
    TaskSettings,
)
from nemo_lite.config.task_specs import REWARD
from nemo_lite.data.example import Example
from nemo_lite.data.prompts import has_answer
from nemo_lite.data.rows.conversations import is_conversation
from nemo_lite.data.tokens.chat import ChatTemplate
from nemo_lite.data.tokens.conversation_tokens import ConversationTokenizer
from nemo_lite.data.tokens.labels import head_of
from nemo_lite.data.tokens.length_limit import resolve_max_length
from nemo_lite.data.tokens.sequences import SequenceBuilder
from nemo_lite.data.values import at
from nemo_lite.engine.trained_model import open_trained
from nemo_lite.families.architecture import Architecture
from nemo_lite.families.trained import TrainedModel
from nemo_lite.hf.any_model.choice import choose_layers
from nemo_lite.hf.source import ModelSource
from nemo_lite.hf.weights import InitialWeights
from nemo_lite.parallel.layout import Layout
from nemo_lite.rewards.functions import check_options
from nemo_lite.rewards.groups import Group
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.tasks import build_prediction_task

_OPTIONS = ("revision", "overlong")
_OVERLONG = ("error", "truncate", "drop")
_ROWS_AT_ONCE = 512
# The run's own groups and kernels belong to the model that trains.
_PLAIN_RANKS = {"cp": 1, "gtp": 1, "vpp": 1, "groups": {}, "group_builder": "grid", "all_reduce": "native"}
_UNSPLIT = {"tp": 1, "pp": 1, "ep": 1, "expert_tp": 1, "sequence_parallel": None}


@dataclass
class RewardModel:
    key: str
    settings: Settings
    source: ModelSource
    model: TrainedModel
    weights: InitialWeights
    date: datetime.date
    _loaded: dict[Any, tuple[Any, StepBuilder]] = field(default_factory=dict, repr=False)

    @property
    def label(self) -> str:
        return str(self.settings.model.path)

    @classmethod
    def of(cls, entry: RewardEntry, settings: Settings) -> "RewardModel":
        """This fetches and checks the weights."""
        check_options(entry.key, "a reward model", entry.options, _OPTIONS)
        if entry.options.get("overlong", "error") not in _OVERLONG:
            raise NemoLiteError(f"rewards.{entry.key}.overlong is one of {', '.join(_OVERLONG)}.")
        try:
            settings, source = open_trained(_settings_for(entry, settings))
            head = head_of(source)
            if head is None or len(head.names) != 1:
                raise NemoLiteError(
                    f"{entry.model} is no reward model, as it has no head with one output. "
                    "Name a run with task=reward."
                )
            settings, architecture = _in_a_layout(settings, source)
            model = TrainedModel(architecture.with_stored_names(source), 1, settings.peft)
            weights = InitialWeights.find(
                source, model.architecture, model.table, True, settings.seed, cache=settings.cache_path
            )
        except NemoLiteError as error:
            problem = str(error).removeprefix("model.path: ")
            raise NemoLiteError(f"rewards.{entry.key}.model: {problem}") from None
        return cls(entry.key, settings, source, model, weights, datetime.date.today())

    def values_beside(self, run: Settings, layout: Layout) -> int:
        """How many of its weights a rank holds, in a run of these settings and this layout."""
        try:
            _check_split(self.model.architecture, run.parallel.model_copy(update=_PLAIN_RANKS))
        except NemoLiteError:
            layout = Layout()
        rows = self.model.table.values()
        shares = (row.size // (layout.tp if row.expert is None else layout.expert_ranks) for row in rows)
        return sum(shares) // layout.pp

    def score(
        self, groups: dict[int, Group], control: dist.ProcessGroup, device: torch.device
    ) -> dict[int, list[float]]:
        """Every rank calls it with all groups, runs its share of them, and gets all scores."""
        examples = {
            (index, sample): self._example(group, sample)
            for index, group in sorted(groups.items())
            for sample in range(len(group.completions))
        }
        scores = {index: [np.nan] * len(group.completions) for index, group in groups.items()}
        engine, build = self.load(control, device)
        for some in batched(((key, each) for key, each in examples.items() if each), _ROWS_AT_ONCE):
            outputs = engine.score(build([example for _, example in some]))
            if not outputs.isfinite().all():
                raise NemoLiteError("Its scores are not finite. Check its weights.")
            for ((index, sample), _), score in zip(some, outputs.flatten().tolist(), strict=True):
                scores[index][sample] = score
        return scores

    def _example(self, group: Group, sample: int) -> Example | None:
        answer = group.completions[sample]
        # A thought that was cut off parses into no answer, which some templates refuse.
        if is_conversation(answer) and has_answer({"content": ""} | group.turns(sample)[-1]):
            answer = group.turns(sample)
        with at("A completion"):
            (sequence,), _ = self._sequencer.answers(group.prompts[sample], [answer], group.options)
        limit, overlong = resolve_max_length(self.settings.data, self.source), self.settings.data.overlong
        if len(sequence) > limit and overlong == "error":
            raise NemoLiteError(
                f"A prompt and its completion have {len(sequence):,} tokens, and it reads at most {limit:,}. "
                f"Lower generate.max_new_tokens, or set +rewards.{self.key}.overlong=truncate."
            )
        if not sequence or (len(sequence) > limit and overlong == "drop"):
            return None
        return Example((sequence.part(0, limit),), 0, np.empty(0, np.float32))

    @cached_property
    def _sequencer(self) -> SequenceBuilder:
        template = ChatTemplate.of(self.source, self.settings.data, self.date)
        return SequenceBuilder(ConversationTokenizer(template, False, False), needs_targets=False)

    def load(self, control: dist.ProcessGroup, device: torch.device) -> tuple[Any, StepBuilder]:
        """It stays loaded for as long as these ranks live."""
        from nemo_lite.engine.engine import Engine
        from nemo_lite.parallel.groups import build_groups

        if control not in self._loaded:
            settings, backend = self.settings, dist.get_default_backend_for_device(device)
            layout = Layout.resolve(settings.parallel, control.size())
            groups = build_groups(layout, settings.parallel, backend, control, None)
            engine = Engine(settings, self.model, self.weights, groups, device, self.source, only_scores=True)
            packing = engine.network.fitted(Packing.resolve(settings, layout, device.type))
            terms = build_prediction_task(REWARD.name, None).terms
            self._loaded = {control: (engine, StepBuilder(packing, groups.data_rank, 0, lambda _: [], terms))}
        return self._loaded[control]


def _settings_for(entry: RewardEntry, run: Settings) -> Settings:
    """Only the run's devices, layout and precision carry over."""
    model = packaged("model/default") | {"path": entry.model, "quantize": None}
    model |= {"revision": entry.options.get("revision"), "trust_remote_code": run.model.trust_remote_code}
    data: dict[str, Any] = {"chat_template": None, "chat_template_kwargs": {}, "max_length": None}
    data |= {"overlong": entry.options.get("overlong", "error"), "pad_seq_length_to_mult": None}
    return run.model_copy(
        update={
            "task": TaskSettings(name=REWARD.name),
            "model": ModelSettings(**model),
            "data": run.data.model_copy(update=data),
            "parallel": run.parallel.model_copy(update=_PLAIN_RANKS),
            "precision": PrecisionSettings(name="auto") if run.precision.name == "fp8" else run.precision,
            "peft": PeftSettings(name="none"),
        }
    )


def _in_a_layout(settings: Settings, source: ModelSource) -> tuple[Settings, Architecture]:
    """It is split as the run's model is, if its sizes allow that. Otherwise each rank holds all of it."""
    parallel = settings.parallel
    with suppress(NemoLiteError):
        split, architecture = choose_layers(settings, source)
        _check_split(architecture, parallel)
        return split, architecture
    whole = settings.model_copy(update={"parallel": parallel.model_copy(update=_UNSPLIT)})
    return choose_layers(whole, source)


def _check_split(architecture: Architecture, parallel: ParallelSettings) -> None:
    ranks = parallel.tp * parallel.pp * parallel.ep * parallel.expert_tp
    architecture.check_layout(Layout.resolve(parallel, ranks))
