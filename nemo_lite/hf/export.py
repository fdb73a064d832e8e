"""Write a Hugging Face folder from a stream of trained tensors."""

import json
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import Field
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from nemo_lite.config.schema import ModelSettings, PeftSettings
from nemo_lite.families.trained import TrainedModel, split_key
from nemo_lite.hf.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, KEY_PREFIX, NEEDED_FILES
from nemo_lite.hf.adapter_export import PeftAdapter, as_peft
from nemo_lite.hf.adapter_notes import ADAPTER_NOTES, AdapterNotes, TrainingNotes
from nemo_lite.hf.any_model.choice import describe_model
from nemo_lite.hf.fingerprint import fingerprint
from nemo_lite.hf.merge import Update, merged
from nemo_lite.hf.merge_dtype import MOST_LOST, dtype_that_keeps, share_lost, share_of_adapter_lost
from nemo_lite.hf.reference import REFERENCE_FILE
from nemo_lite.hf.side_files import SIDE_FILES, dump_json
from nemo_lite.hf.source import WEIGHTS, WEIGHTS_INDEX, ModelSource, has_weights
from nemo_lite.hf.weights import InitialWeights, with_mean_rows
from nemo_lite.support import files
from nemo_lite.support.errors import NemoLiteError

SHARD_BYTES = 2**30  # This much waits in host memory at most, beside one tensor.
_WRITTEN = [
    "config.json",
    *SIDE_FILES,
    REFERENCE_FILE,
    WEIGHTS,
    WEIGHTS_INDEX,
    "model-*-of-*.safetensors",
    "adapter",
]
Tensors = Iterable[tuple[str, Tensor]]


class ExportPlan(TrainingNotes):
    """All that an export needs beside the trained tensors. A checkpoint keeps it."""

    files: dict[str, bytes] = Field(default_factory=dict, exclude=True)  # The config and the tokenizer.
    dtype: Literal["float32", "bfloat16"]
    base: ModelSettings
    base_fingerprint: str
    seed: int
    head_size: int | None
    peft: PeftSettings
    copies_from_base: bool = False  # Whether the model has tensors that the run does not train.
    # The adapter that the run started from, and its fingerprint, if the export needs its frozen values.
    earlier_adapter: tuple[ModelSettings, str] | None = None
    # In a run that version 0.1 began, an earlier adapter's settings also replace a given default value.
    defaults_follow_adapter: bool = True

    @property
    def needs_base(self) -> bool:
        return self.copies_from_base or self.peft.is_lora


def write_export(
    folder: Path, plan: ExportPlan, trained: Tensors, cache: Path, dtype: torch.dtype | None = None
) -> None:
    """Without `dtype` it has the run's type, or float32 if that type would lose much of LoRA's update."""
    is_given, runs_dtype = dtype is not None, getattr(torch, plan.dtype)
    chosen = dtype or runs_dtype
    with _model_folder(folder, plan.files) as draft, _on_all_cores():
        model, base = _open_base(plan, cache) if plan.needs_base else (None, None)
        if base is not None:
            trained = _with_rows_in_place(trained, base)
        if model and base and plan.peft.is_lora:
            adapter = dict(trained)
            _write_adapter(draft / "adapter", plan, as_peft(model, adapter, base))
            updates, scale = {}, plan.peft.alpha / plan.peft.rank
            for row in model.adapted:
                a, b = (adapter[factor.name] for factor in model.factors(row))
                updates[row.name] = Update.of(a, b, scale, row.is_transposed)
            chosen = dtype_that_keeps(share_lost(base, model.adapted, updates.get, chosen), chosen, is_given)
            trained = _merged(base, adapter, updates, bool(plan.base.quantize), chosen)
        _write_model(draft, _completed(trained, base, chosen), None if chosen == runs_dtype else chosen)


def write_merged(
    folder: Path,
    source: ModelSource,
    side_files: dict[str, bytes],
    dtype: torch.dtype,
    keeps_update: bool = True,
    cache: Path | None = None,
) -> None:
    """With `keeps_update` the type is float32 where `dtype` would lose much of the adapter's update."""
    if (reference := source.named_folder / REFERENCE_FILE).is_file():
        side_files = side_files | {REFERENCE_FILE: reference.read_bytes()}
    with _model_folder(folder, side_files) as draft, _on_all_cores():
        weights = _weights_of(source, cache)
        chosen = dtype_that_keeps(share_of_adapter_lost(weights, dtype), dtype, is_given=not keeps_update)
        _write_model(draft, _completed((), weights, chosen), None if chosen == dtype else chosen)


def merged_tensors(
    source: ModelSource, dtype: torch.dtype, cache: Path | None = None
) -> Iterator[tuple[str, Tensor]]:
    """A source's model, dequantized and with any adapter merged, by the names in its base's files."""
    return _completed((), _weights_of(source, cache), dtype)


def merge_loses_update(source: ModelSource, dtype: torch.dtype, cache: Path | None = None) -> bool:
    """Whether `dtype` loses much of LoRA's update, which an adapter or the export of its run holds."""
    if source.adapter is not None:
        return share_of_adapter_lost(_weights_of(source, cache), dtype) > MOST_LOST
    if dtype == torch.float32 or not (source.folder / "adapter" / ADAPTER_NOTES).is_file():
        return False
    of_run = AdapterNotes.read(source.folder / "adapter").config
    return of_run != source.config and _with_dtype(of_run, "float32") == source.config


def _weights_of(source: ModelSource, cache: Path | None) -> InitialWeights:
    model = describe_model(source).as_stored(source.tensors)
    return InitialWeights.find(source, model, model.table(source.head_size), True, 0, cache=cache)


@contextmanager
def _on_all_cores() -> Iterator[None]:
    """torchrun gives a rank one thread, but the other ranks only wait while the first one exports."""
    threads = torch.get_num_threads()
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _model_folder(folder: Path, side_files: dict[str, bytes]) -> Iterator[Path]:
    """A draft that takes the folder's place, once the caller has added the weights."""
    folder = folder.expanduser().resolve()
    if Path.cwd().is_relative_to(folder):
        raise NemoLiteError(f"An export replaces its folder, so it cannot go to the working one, {folder}.")
    try:
        with files.whole_folder(folder) as draft:
            files.check_replaceable(folder, "a model", has_weights(folder))
            _keep_other_files(folder, draft, [*_WRITTEN, *side_files])
            files.write_files(draft, side_files)
            yield draft
    except (OSError, SafetensorError) as error:
        raise NemoLiteError(f"Could not write {folder}: {error}.") from None


def _rounded(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    rounded = tensor.to(dtype)
    # The extremes show any NaN too, and need no second tensor of this size.
    if rounded.numel() and not all(extreme.isfinite() for extreme in rounded.aminmax()):
        if dtype == torch.float16 and not rounded.isnan().any():
            raise NemoLiteError(f"{name} has values beyond float16's range. Export in bfloat16 or float32.")
        raise NemoLiteError(f"{name} is not finite, so the model is of no use. Its training has diverged.")
    return rounded


def _keep_other_files(folder: Path, draft: Path, written: list[str]) -> None:
    """Copy what an export does not write, such as a model card that the user put beside an earlier one."""
    ours = {path for pattern in written for path in folder.glob(pattern)}

    def ignore(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(parent, name) in ours]

    if folder.exists():
        shutil.copytree(folder, draft, symlinks=True, ignore=ignore, dirs_exist_ok=True)


def _write_model(folder: Path, tensors: Tensors, new_dtype: torch.dtype | None) -> None:
    """`new_dtype` replaces the type that the folder's config.json names."""
    if new_dtype is not None:
        config = json.loads((folder / "config.json").read_bytes())
        (folder / "config.json").write_bytes(dump_json(_with_dtype(config, _name(new_dtype))))
    _write_shards(folder, tensors)


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """A model with a vision or an audio encoder names its text model's type a second time."""
    changed = {key: dtype for key in ("dtype", "torch_dtype") if key in config}
    text_config = config.get("text_config")
    return config | changed | ({"text_config": _with_dtype(text_config, dtype)} if text_config else {})


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _write_shards(folder: Path, tensors: Tensors) -> None:
    shards: list[list[str]] = []
    waiting: dict[str, Tensor] = {}
    total = flushed = 0

    def flush() -> None:
        _save(waiting, folder / str(len(shards)))
        shards.append(list(waiting))
        waiting.clear()

    for name, tensor in tensors:
        stored = tensor.cpu().contiguous()
        if waiting and total - flushed + stored.nbytes > SHARD_BYTES:
            flush()
            flushed = total
        waiting[name] = stored
        total += stored.nbytes
    flush()
    if len(shards) == 1:
        (folder / "0").rename(folder / WEIGHTS)
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        (folder / str(number)).rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2))


def _save(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    save_file(tensors, path, metadata={"format": "pt"} | (metadata or {}))
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors lets only the file's owner read it.
    if metadata:
        # safetensors writes its entries in a random order, and the file's hash is the adapter's identity.
        with path.open("r+b") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            file.seek(8)
            file.write(json.dumps(header, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode())


def _open_base(plan: ExportPlan, cache: Path) -> tuple[TrainedModel, InitialWeights]:
    settings, expected = plan.earlier_adapter or (plan.base, plan.base_fingerprint)
    # `--base-model` may have moved the base of the earlier adapter. One on the hub is named by its commit.
    is_moved = plan.earlier_adapter is not None and plan.base.revision is None
    source = ModelSource.open(settings, plan.base.path if is_moved else None)
    model = describe_model(source)
    if fingerprint(source, model, plan.seed, cache) != expected:
        raise NemoLiteError(f"{settings.path} is not the model that this run was trained on.")
    trained = TrainedModel(model.as_stored(source.tensors), plan.head_size, plan.peft)
    lora = plan.peft if plan.earlier_adapter else None
    keep_head = not plan.base.reset_head
    return trained, InitialWeights.find(source, model, trained.base, keep_head, plan.seed, lora, cache)


def _with_rows_in_place(trained: Tensors, base: InitialWeights) -> Iterator[tuple[str, Tensor]]:
    """Of a frozen embedding only some tokens' rows were trained. They may lie past the base's last row."""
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
    """The trained tensors, and then all others of the base. Those that no run trains keep their dtype."""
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
) -> Iterator[tuple[str, Tensor]]:
    device = next(iter(updates.values())).left.device  # During a run that is its GPU.
    for name, row in base.table.items():
        if not row.is_fixed:
            weight = adapter[name] if name in adapter else base.read(name)
            if (rounds := is_quantized and row.is_projection) or name in updates:
                weight = merged(
                    weight,
                    updates.get(name),
                    rounds_to_nf4=rounds,
                    is_transposed=row.is_transposed,
                    dtype=dtype,
                    device=device,
                )
            yield name, weight


def _write_adapter(folder: Path, plan: ExportPlan, adapter: PeftAdapter) -> None:
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if plan.head_size is None else "SEQ_CLS",
        "base_model_name_or_path": None if plan.base.random_init else plan.base.path,
        "revision": plan.base.revision,
        "r": plan.peft.rank,
        "lora_alpha": plan.peft.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        **adapter.config,
    }
    # The tokenizer's files hold a head's pad token, new tokens and a new chat template.
    side_files = {name: content for name, content in plan.files.items() if name != "config.json"}
    files.write_files(folder, side_files)
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))
    notes = AdapterNotes(
        config=json.loads(plan.files["config.json"]),
        quantize=plan.base.quantize,
        base_fingerprint=plan.base_fingerprint,
        inherits_values=plan.earlier_adapter is not None,
        has_joined_ranks=adapter.has_joined_ranks,
        **plan.model_dump(include=set(TrainingNotes.model_fields)),
    )
    (folder / ADAPTER_NOTES).write_text(notes.model_dump_json(indent=2))
    prefixed = {KEY_PREFIX + name: tensor.cpu().contiguous() for name, tensor in adapter.tensors.items()}
    needed = [ADAPTER_NOTES, *sorted(side_files.keys() - {REFERENCE_FILE})]
    _save(prefixed, folder / ADAPTER_WEIGHTS, {NEEDED_FILES: "\n".join(needed)})
