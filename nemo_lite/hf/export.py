"""Write a Hugging Face folder from a stream of trained tensors."""

import json
import math
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel, Field
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from nemo_lite.config.schema import ModelSettings, PeftSettings
from nemo_lite.families.trained import TrainedModel, split_key
from nemo_lite.hf.adapter import ADAPTER_CONFIG, ADAPTER_NOTES, ADAPTER_WEIGHTS, KEY_PREFIX, AdapterNotes
from nemo_lite.hf.adapter_export import PeftAdapter, as_peft
from nemo_lite.hf.any_model.choice import describe_model
from nemo_lite.hf.fingerprint import fingerprint
from nemo_lite.hf.reference import REFERENCE_FILE
from nemo_lite.hf.side_files import SIDE_FILES
from nemo_lite.hf.source import WEIGHTS, WEIGHTS_INDEX, ModelSource, has_weights
from nemo_lite.hf.weights import InitialWeights
from nemo_lite.support import console, files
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
_ROUNDING_TO_REPORT = 0.25  # This is a share of the update's norm.
Tensors = Iterable[tuple[str, Tensor]]


class ExportPlan(BaseModel):
    """All that an export needs beside the trained tensors. A checkpoint keeps it."""

    files: dict[str, bytes] = Field(default_factory=dict, exclude=True)  # The config and the tokenizer.
    dtype: Literal["float32", "bfloat16"]
    base: ModelSettings
    base_fingerprint: str
    seed: int
    head_size: int | None
    peft: PeftSettings
    copies_from_base: bool = False  # Whether the model has tensors that the run does not train.
    trained_token_ids: tuple[int, ...] = ()  # If there are any, the embeddings' other rows were frozen.
    continues_adapter: bool = False

    @property
    def needs_base(self) -> bool:
        return self.copies_from_base or self.peft.is_lora


def write_export(folder: Path, plan: ExportPlan, trained: Tensors, cache: Path) -> None:
    dtype = getattr(torch, plan.dtype)
    with _model_folder(folder, plan.files) as draft:
        model, base = _open_base(plan, cache) if plan.needs_base else (None, None)
        if base is not None:
            trained = _with_rows_in_place(trained, base)
        if model and base and plan.peft.is_lora:
            adapter = dict(trained)
            _write_adapter(draft / "adapter", plan, as_peft(model, adapter, base))
            trained = _merged(model, base, adapter, dtype)
        _write_shards(draft, _completed(trained, base, dtype))


def write_merged(folder: Path, source: ModelSource, side_files: dict[str, bytes], dtype: torch.dtype) -> None:
    if (reference := source.named_folder / REFERENCE_FILE).is_file():
        side_files = side_files | {REFERENCE_FILE: reference.read_bytes()}
    with _model_folder(folder, side_files) as draft:
        _write_shards(draft, merged_tensors(source, dtype))


def merged_tensors(source: ModelSource, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """A source's model, unpacked and with any adapter merged, by the names in its base's files."""
    model = describe_model(source).as_stored(source.tensors)
    return _completed((), InitialWeights.find(source, model, model.table(source.head_size), True, 0), dtype)


@contextmanager
def _model_folder(folder: Path, side_files: dict[str, bytes]) -> Iterator[Path]:
    """A draft that takes the folder's place, once the caller has added the weights."""
    folder = folder.expanduser().resolve()
    if Path.cwd().is_relative_to(folder):
        raise NemoLiteError(f"An export replaces its folder, so it cannot go to the working one, {folder}.")
    files.check_replaceable(folder, "a model", has_weights(folder))
    try:
        with files.whole_folder(folder) as draft:
            _keep_other_files(folder, draft, [*_WRITTEN, *side_files])
            files.write_files(draft, side_files)
            yield draft
    except (OSError, SafetensorError) as error:
        raise NemoLiteError(f"Could not write {folder}: {error}.") from None


def _rounded(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if not tensor.isfinite().all():
        raise NemoLiteError(f"{name} is not finite, so the model is of no use. Its training has diverged.")
    rounded = tensor.to(dtype)
    if dtype == torch.float16 and rounded.isinf().any():
        raise NemoLiteError(f"{name} has values beyond float16's range. Export in bfloat16 or float32.")
    return rounded


def _keep_other_files(folder: Path, draft: Path, written: list[str]) -> None:
    """Copy what an export does not write, such as a model card that the user put beside an earlier one."""
    ours = {path for pattern in written for path in folder.glob(pattern)}

    def ignore(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(parent, name) in ours]

    if folder.exists():
        shutil.copytree(folder, draft, symlinks=True, ignore=ignore, dirs_exist_ok=True)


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


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors lets only the file's owner read it.


def _open_base(plan: ExportPlan, cache: Path) -> tuple[TrainedModel, InitialWeights]:
    source = ModelSource.open(plan.base)
    model = describe_model(source)
    if fingerprint(source, model, plan.seed, cache) != plan.base_fingerprint:
        raise NemoLiteError(f"{source.name} is not the model that this run was trained on.")
    trained = TrainedModel(model.as_stored(source.tensors), plan.head_size, plan.peft)
    weights = InitialWeights.find(source, model, trained.base, not plan.base.reset_head, plan.seed)
    return trained, replace(weights, is_quantized=True) if plan.base.quantize else weights


def _with_rows_in_place(trained: Tensors, base: InitialWeights) -> Iterator[tuple[str, Tensor]]:
    """Of a frozen embedding only new tokens' rows were trained. They may lie past the base's last row."""
    parts: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for key, tensor in trained:
        name, rows = split_key(key)
        if name == key:
            yield name, tensor
        else:
            parts[name][rows.start] = tensor
    for name, by_start in parts.items():
        whole = base.read(name)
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
            keeps_type = name not in base.packed and (name not in base.table or base.table[name].is_fixed)
            yield name, base.read(name) if keeps_type else _rounded(name, base.read(name), dtype)


def _merged(
    model: TrainedModel, base: InitialWeights, adapter: dict[str, Tensor], dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    updates, errors = [], []
    adapted = {row.name: model.factors(row) for row in model.adapted}
    for name in (name for name, row in model.base.items() if not row.is_fixed):
        weight = adapter[name] if name in adapter else base.read(name)
        if name in adapted:
            a, b = (adapter[factor.name] for factor in adapted[name])
            before = weight.to(a)
            update = (b @ a).mT if model.base[name].is_transposed else b @ a
            weight = before.add(update, alpha=model.peft.alpha / model.peft.rank)
            updates.append(torch.dist(weight, before).item())
            # The error is measured against the base as the run rounded it.
            errors.append(torch.dist(weight.to(dtype).to(a) - before.to(dtype), weight - before).item())
        yield name, weight
    if (error := math.hypot(*errors)) > _ROUNDING_TO_REPORT * (norm := math.hypot(*updates)):
        short_name = "fp16" if dtype == torch.float16 else "bf16"
        console.warn(
            f"The adapters' update is so small that merging it into {short_name} weights makes an error of "
            f"{error / norm:.0%} of it. The export's adapter/ holds it exactly."
        )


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
        trained_token_ids=plan.trained_token_ids,
        continues_adapter=plan.continues_adapter,
        has_joined_ranks=adapter.has_joined_ranks,
    )
    (folder / ADAPTER_NOTES).write_text(notes.model_dump_json(indent=2))
    prefixed = {KEY_PREFIX + name: tensor.cpu().contiguous() for name, tensor in adapter.tensors.items()}
    _save(prefixed, folder / ADAPTER_WEIGHTS)
