"""Tell one model from another, by the hashes of its weights and by its description."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from nemo_lite.families.architecture import Architecture
from nemo_lite.hf.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CHANGED_BY_A_RUN
from nemo_lite.hf.any_model.architecture import CONFIG_METADATA
from nemo_lite.hf.any_model.choice import describe_model
from nemo_lite.hf.source import ModelSource
from nemo_lite.support.cache import cached, file_hash, hash_of
from nemo_lite.support.errors import NemoLiteError

_CHANGED_BY_AN_EXPORT = (*CHANGED_BY_A_RUN, "dtype", "torch_dtype", "vocab_size")
# Stored runs began these families on transformers' layers, so their fingerprints keep that form.
_HASHED_BY_CONFIG = ("deepseek_v3", "glm4_moe_lite")


def fingerprint(source: ModelSource, model: Architecture, seed: int, cache: Path | None) -> str:
    """A hash that stays the same when the model's files move. Random weights are known by their seed."""
    weights = [seed, model.init_std] if source.is_random else weight_hashes(source, cache)
    if not model.fallback_reason and model.model_type not in _HASHED_BY_CONFIG:
        return model.fingerprint(source, weights)
    # Only transformers knows which fields change the outputs, so nearly all of the config is hashed.
    config = {key: value for key, value in source.config.items() if key not in CONFIG_METADATA}
    return hash_of([config, weights, source.new_token_ids])


def check_base(source: ModelSource, cache: Path | None) -> None:
    """Refuse an adapter of ours whose base has changed since training. PEFT records no hash of the base."""
    adapter, base = source.adapter, source.base
    if adapter is None or base is None:
        return
    if trained_on := adapter.notes.base_fingerprint:
        has_changed = fingerprint(base, describe_model(base), 0, cache) != trained_on
    else:  # An adapter of version 0.1 that was moved out of its run records only the base's config.
        noted = adapter.notes.config.get("text_config") or adapter.notes.config
        keys = noted.keys() & base.text_config.keys() - {*CONFIG_METADATA, *_CHANGED_BY_AN_EXPORT}
        has_changed = any(noted[key] != base.text_config[key] for key in keys)
    if has_changed:
        raise NemoLiteError(
            f"{base.name} is not the model that the adapter {adapter.name} was trained on: its weights or "
            f"its config have changed. Set base_model_name_or_path in the adapter's {ADAPTER_CONFIG} to that "
            "model, or use the merged model of the adapter's run."
        )


def weight_hashes(source: ModelSource, cache: Path | None) -> list[Any]:
    """The hashes of the weight files. For an adapter, its own file and its scaling are added."""
    hashes: list[Any] = [_file_hash(path, cache) for path in source.weight_files]
    if (adapter := source.adapter) is not None:
        scales = adapter.config.model_dump(include={"lora_alpha", "use_rslora", "alpha_pattern"})
        hashes += [_file_hash(adapter.folder / ADAPTER_WEIGHTS, cache), scales, adapter.notes.quantize]
    return [*hashes, "nf4"] if source.rounds_to_nf4 else hashes


def _file_hash(path: Path, cache: Path | None) -> str:
    if cache is None:
        return file_hash(path)
    status = path.stat()
    stamp = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return cached(cache / "weight_hashes", stamp, lambda _: file_hash(path)).summary


def differing_traits(first: Architecture, second: Architecture) -> list[str]:
    """The fields that keep the weights of one model from running in the layers of the other."""
    irrelevant = ("context_length", "init_std", "pad_token_id", "carried", "spelling", "prefix")
    names = (each.name for each in fields(first) if each.compare and each.name not in irrelevant)
    return [name for name in names if getattr(first, name) != getattr(second, name, None)]
