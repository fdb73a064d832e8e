"""Export a model: the trained tensors, completed from their base model, with any adapter merged in."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from nemo_lite.families.trained import TrainedModel, split_key
from nemo_lite.hf.adapter_export import write_adapter
from nemo_lite.hf.adapter_notes import ADAPTER_NOTES, AdapterNotes
from nemo_lite.hf.any_model.choice import describe_model
from nemo_lite.hf.config_file import with_dtype
from nemo_lite.hf.export_folder import Tensors, model_folder, set_dtype, write_shards
from nemo_lite.hf.export_plan import ExportPlan
from nemo_lite.hf.fingerprint import fingerprint
from nemo_lite.hf.merge import Update, merged
from nemo_lite.hf.merge_dtype import MOST_LOST, dtype_that_keeps, share_lost, share_of_adapter_lost
from nemo_lite.hf.reference import REFERENCE_FILE
from nemo_lite.hf.source import ModelSource
from nemo_lite.hf.weights import InitialWeights, with_mean_rows
from nemo_lite.support.errors import NemoLiteError


def write_export(
    folder: Path,
    plan: ExportPlan,
    trained: Tensors,
    cache: Path,
    dtype: torch.dtype | None = None,
    device: torch.device | str = "cpu",
) -> None:
    """By default the export has the run's dtype, or float32 if that would lose much of LoRA's update.

    That update is merged on `device`, a block at a time.
    """
    is_given, runs_dtype = dtype is not None, getattr(torch, plan.dtype)
    chosen = dtype or runs_dtype
    with model_folder(folder, plan.files) as draft:
        model, base = _open_base(plan, cache) if plan.needs_base else (None, None)
        if base is not None:
            trained = _with_rows_in_place(trained, base)
        if model and base and plan.peft.is_lora:
            adapter = dict(trained)
            write_adapter(draft / "adapter", plan, model, adapter, base)
            updates, scale = {}, plan.peft.alpha / plan.peft.rank
            for row in model.adapted:
                a, b = (adapter[factor.name] for factor in model.factors(row))
                updates[row.name] = Update.of(a, b, scale, row.is_transposed)
            chosen = dtype_that_keeps(share_lost(base, model.adapted, updates.get, chosen), chosen, is_given)
            trained = _merged(base, adapter, updates, bool(plan.base.quantize), chosen, device)
        if chosen != runs_dtype:
            set_dtype(draft, chosen)
        write_shards(draft, _completed(trained, base, chosen))


def write_merged(
    folder: Path,
    source: ModelSource,
    side_files: dict[str, bytes],
    dtype: torch.dtype,
    keeps_update: bool = True,
    cache: Path | None = None,
) -> None:
    """Merge an adapter into its base. `keeps_update` allows float32 where `dtype` would lose the update."""
    if (reference := source.named_folder / REFERENCE_FILE).is_file():
        side_files = side_files | {REFERENCE_FILE: reference.read_bytes()}
    with model_folder(folder, side_files) as draft:
        weights = _weights_of(source, cache)
        chosen = dtype_that_keeps(share_of_adapter_lost(weights, dtype), dtype, is_given=not keeps_update)
        if chosen != dtype:
            set_dtype(draft, chosen)
        write_shards(draft, _completed((), weights, chosen))


def merged_tensors(
    source: ModelSource, dtype: torch.dtype, cache: Path | None = None
) -> Iterator[tuple[str, Tensor]]:
    """A source's model, dequantized and with any adapter merged, by the names in its base's files."""
    return _completed((), _weights_of(source, cache), dtype)


def merge_loses_update(source: ModelSource, dtype: torch.dtype, cache: Path | None = None) -> bool:
    """Whether `dtype` loses much of the LoRA update in an adapter, or in a LoRA run's merged model."""
    if source.adapter is not None:
        return share_of_adapter_lost(_weights_of(source, cache), dtype) > MOST_LOST
    if dtype == torch.float32 or not (source.folder / "adapter" / ADAPTER_NOTES).is_file():
        return False
    # The export has decided already: it is float32, unlike its run, exactly if the update needed that.
    run_config = AdapterNotes.read(source.folder / "adapter").config
    return run_config != source.config and with_dtype(run_config, "float32") == source.config


def _weights_of(source: ModelSource, cache: Path | None) -> InitialWeights:
    model = describe_model(source).with_stored_names(source)
    return InitialWeights.find(source, model, model.table(source.head_size), True, 0, cache=cache)


def _rounded(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    rounded = tensor.to(dtype)
    # The extremes show any NaN too, and need no second tensor of this size.
    if rounded.numel() and not all(extreme.isfinite() for extreme in rounded.aminmax()):
        if dtype == torch.float16 and not rounded.isnan().any():
            raise NemoLiteError(f"{name} has values beyond float16's range. Export in bfloat16 or float32.")
        raise NemoLiteError(f"{name} is not finite, so the model is of no use. Its training has diverged.")
    return rounded


def _open_base(plan: ExportPlan, cache: Path) -> tuple[TrainedModel, InitialWeights]:
    settings, expected = plan.earlier_adapter or (plan.base, plan.base_fingerprint)
    # `--base-model` may have moved the base of the earlier adapter. One on the hub is named by its commit.
    is_moved = plan.earlier_adapter is not None and plan.base.revision is None
    source = ModelSource.open(settings, plan.base.path if is_moved else None)
    model = describe_model(source)
    if fingerprint(source, model, plan.seed, cache) != expected:
        raise NemoLiteError(f"{settings.path} is not the model that this run was trained on.")
    trained = TrainedModel(model.with_stored_names(source), plan.head_size, plan.peft)
    lora = plan.peft if plan.earlier_adapter else None
    keep_head = not plan.base.reset_head
    return trained, InitialWeights.find(source, model, trained.base, keep_head, plan.seed, lora, cache)


def _with_rows_in_place(trained: Tensors, base: InitialWeights) -> Iterator[tuple[str, Tensor]]:
    """Put the trained rows of a frozen embedding or head into it. New tokens' rows may extend it."""
    parts: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for key, tensor in trained:
        name, rows = split_key(key)
        if name == key:
            yield name, tensor
        else:
            parts[name][rows.start] = tensor
    for name, by_start in parts.items():
        whole = with_mean_rows(base.read(name), max(by_start))
        for start, tensor in sorted(by_start.items()):
            whole = torch.cat([whole[:start], tensor.cpu(), whole[start + len(tensor) :]])
        yield name, whole


def _completed(
    trained: Tensors, base: InitialWeights | None, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """The trained tensors, and then the rest of the base. Buffers and carried tensors keep their dtype."""
    written = set()
    for name, tensor in trained:
        written.add(name)
        yield name, _rounded(name, tensor, dtype)
    if base is not None:
        for name in (name for name in (*base.table, *base.carried) if name not in written):
            keeps_type = name not in base.quantized and (name not in base.table or base.table[name].is_fixed)
            yield name, base.read(name) if keeps_type else _rounded(name, base.read(name), dtype)


def _merged(
    base: InitialWeights,
    adapter: dict[str, Tensor],
    updates: dict[str, Update],
    is_quantized: bool,
    dtype: torch.dtype,
    device: torch.device | str,
) -> Iterator[tuple[str, Tensor]]:
    for name, row in base.table.items():
        if row.is_fixed:
            continue
        weight = adapter[name] if name in adapter else base.read(name)
        if (rounds := is_quantized and row.is_projection) or name in updates:
            weight = merged(weight, updates.get(name), rounds, row.is_transposed, dtype, device)
        yield name, weight
