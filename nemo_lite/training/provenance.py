"""What a checkpoint or an export records about its run: the resume invariants, and the plan of the export."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nemo_lite.backends.runtime import Runtime
from nemo_lite.checkpoint.invariants import ORIGINS
from nemo_lite.config.schema import ModelSettings
from nemo_lite.config.task_specs import REWARD_METRICS
from nemo_lite.families.trained import token_tables
from nemo_lite.hf.adapter import StoredAdapter
from nemo_lite.hf.any_model.choice import describe_model
from nemo_lite.hf.export_files import describe_export
from nemo_lite.hf.export_plan import ExportPlan
from nemo_lite.hf.fingerprint import fingerprint
from nemo_lite.hf.reference import reference_file
from nemo_lite.hf.source import ModelSource
from nemo_lite.support.cache import hash_of
from nemo_lite.training.prepared_run import PreparedRun

_DATA_INVARIANTS = {"global_batch_size", "shuffle", "max_length", "overlong", "train_on", "weights"}
_GENERATE_INVARIANTS = {"max_new_tokens", "temperature", "top_p", "top_k", "min_p", "stop", "samples"}
_OF_EVERY_TASK = {"name", "rpo_alpha", "problem_type"}
_MAY_CHANGE = {"reward_timeout", "rollouts_every_n_steps", "tools", "environment"}  # Code may move.


@dataclass(frozen=True)
class Provenance:
    run: PreparedRun
    runtime: Runtime

    @property
    def resume_invariants(self) -> dict[str, Any]:
        """What a resumed run may not change, by config key. Checkpoints store these keys as they are."""
        run, settings, data = self.run, self.run.settings, self.run.data
        task = (settings.task.model_fields_set | _OF_EVERY_TASK) - _MAY_CHANGE
        include: Any = dict.fromkeys(("loss", "peft"), True) | {
            "optim": type(settings.optim).model_fields.keys() - {"moments", "offload"},
            "task": task,
            "data": _DATA_INVARIANTS,
        }
        if settings.task.generates:
            include["generate"] = _GENERATE_INVARIANTS
        sections = settings.model_dump(mode="json", include=include).items()
        return {f"{group}.{key}": value for group, section in sections for key, value in section.items()} | {
            "seed": settings.seed,
            "model.router_aux_loss_coef": settings.model.router_aux_loss_coef,
            "model.quantize": settings.model.quantize,
            "model.freeze": settings.model.freeze,
            "model.new_tokens": settings.model.new_tokens,
            "model.reference": run.separate_reference and run.separate_reference.fingerprint,
            "precision": self.runtime.precision,
            "precision.scaling": self.runtime.scaling,
            "model.path": run.fingerprint,
            "data.train": data.train.fingerprint,
            ORIGINS: data.origins,
            "the sizes of the sources": run.order.mixture and run.order.mixture.sizes,
            "the labels": data.label_space and list(data.label_space.names),
            "checkpoint.monitor": settings.checkpoint.monitor,
            "checkpoint.mode": settings.checkpoint.mode,
            "data.val": data.val.fingerprint if settings.checkpoint.monitor and data.val else None,
            **self._of_rewards_and_teacher,
        }

    @property
    def _of_rewards_and_teacher(self) -> dict[str, Any]:
        run, settings, found = self.run, self.run.settings, dict[str, Any]()
        monitored = str(settings.checkpoint.monitor).removeprefix("val_").partition("/")[0]
        if settings.task.name == "grpo" or monitored in REWARD_METRICS:
            found["the rewards' weights"] = run.scoring.rewards.weights or None
        if settings.task.name == "grpo":  # Rewards and environments read more of a row than its tokens.
            found["the rows' columns"] = run.data.origins.get("data.train")
            found["the tools"] = run.scoring.toolkit and hash_of(list(run.scoring.toolkit.schemas.values()))
        if run.teacher is not None:
            found |= {
                "model.teacher": run.teacher.fingerprint,
                "model.teacher_quantize": settings.model.teacher_quantize,
            }
        return found

    def fingerprints(self) -> dict[str, Any]:
        """What all nodes of one job must agree on, beyond their settings."""
        splits = {"data.val": self.run.data.val, "data.test": self.run.data.test}
        rows = {key: None if split is None else split.fingerprint for key, split in splits.items()}
        return self.resume_invariants | rows | {"model.backend": self.runtime.backend}

    def export_plan(self) -> ExportPlan:
        run, dtype = self.run, self.runtime.export_dtype
        files = describe_export(run.source, run.data.label_space, run.data.tokenizer_changes, dtype)
        if run.task.needs_reference:
            files |= reference_file(run.settings, run.source, (run.separate_reference or run).fingerprint)
        base, base_fingerprint = self._base
        return ExportPlan(
            files=files,
            dtype=dtype,
            base=base,
            base_fingerprint=base_fingerprint,
            seed=run.settings.seed,
            head_size=run.head_size,
            peft=run.settings.peft,
            copies_from_base=run.model.base.keys() != run.trained.keys() or bool(run.weights.carried),
            trained_rows=run.model.row_keys,
            continues_adapter=run.continues_adapter,
            earlier_adapter=self._earlier_adapter,
            defaults_follow_adapter=run.resumed is not None and run.resumed.defaults_follow_adapter,
        )

    @cached_property
    def _base(self) -> tuple[ModelSettings, str]:
        """The model that an export adds the trained tensors to, and its fingerprint.

        After LoRA that is the stock model, without an earlier adapter or new tokens.
        """
        settings, source = self.run.settings, self.run.source
        if not settings.peft.is_lora:
            return _pinned(settings.model, source.adapter or source), self.run.fingerprint
        base = _pinned(settings.model, source).model_copy(update={"new_tokens": []})
        if not (source.adapter or source.new_token_ids):
            return base, self.run.fingerprint
        stock = ModelSource.open(base)
        return base, fingerprint(stock, describe_model(stock), settings.seed, settings.cache_path)

    @cached_property
    def _earlier_adapter(self) -> tuple[ModelSettings, str] | None:
        """The continued adapter, if it has values that neither the stock model nor a checkpoint holds."""
        run, architecture = self.run, self.run.model.architecture
        if not run.continues_adapter or (weights := run.weights.adapter) is None:
            return None
        notes = weights.adapter.notes
        if (
            notes.config and not notes.inherits_values
        ):  # Ours differs from its base only where it was trained.
            return None
        changed = {*weights.whole, *weights.rows}
        if architecture.embedding in changed:  # The other tables were resized with it.
            changed.update(token_tables(architecture))
        frozen = changed - run.trained.keys()
        keeps_a_change = any(name in architecture.carried or name in run.model.base for name in frozen)
        if not (run.source.is_untied or weights.carried or keeps_a_change):
            return None
        return _pinned(run.settings.model, weights.adapter), run.fingerprint


def _pinned(model: ModelSettings, to: ModelSource | StoredAdapter) -> ModelSettings:
    """Name the absolute folder or the hub's commit, which still mean the same model later and elsewhere."""
    path, revision = (to.name, to.folder.name) if to.is_on_hub else (str(to.folder), None)
    return model.model_copy(update={"path": path, "revision": revision} if model.path else {})
