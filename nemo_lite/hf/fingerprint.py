"""What tells one model from another: its weights' hashes, and the numbers that change its maths."""

import json
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import xxhash

from nemo_lite.families.architecture import Architecture
from nemo_lite.hf.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CHANGED_BY_A_RUN
from nemo_lite.hf.any_model.choice import describe_model
from nemo_lite.hf.source import ModelSource
from nemo_lite.support.cache import cached, file_hash, hash_of
from nemo_lite.support.errors import NemoLiteError

# Stored checkpoints hold these families' fingerprints, which therefore must not gain a part.
_DESCRIBED_BY_THE_NUMBERS = ("llama", "mistral", "qwen2", "qwen3")
# RoPE is hashed in rounded form, and the scores' window is dropped where no row is longer than it.
_NOT_TRAITS = ("rope", "scores", "spelling", "context_length", "carried", "prefix")
_NOTES_IN_A_CONFIG = ("_name_or_path", "transformers_version", "use_cache")
_CHANGED_BY_AN_EXPORT = (*CHANGED_BY_A_RUN, "dtype", "torch_dtype", "vocab_size")


def fingerprint(source: ModelSource, model: Architecture, seed: int, cache: Path | None) -> str:
    """Tells one model from another, wherever its files lie."""
    weights = [seed, model.init_std] if source.is_random else weight_hashes(source, cache)
    if not model.layers:
        # Only transformers knows which of the config's fields change the model's outputs.
        config = {key: value for key, value in source.config.items() if key not in _NOTES_IN_A_CONFIG}
        return hash_of([config, weights, source.new_token_ids])
    heads = [count for first in model.attentions[:1] for count in (first.heads, first.kv_heads)]
    numbers = (*heads, model.norm_eps, model.tied, model.shapes(None))
    # The frequencies are rounded, because the last bits of a power differ between processors.
    ropes = dict.fromkeys(attention.rope for attention in model.attentions)
    rope = [f"{value:.3g}" for each in ropes for value in (*each.frequencies, each.scale)]
    scales = [attention.scores.scale for attention in model.attentions]
    traits = [] if model.model_type in _DESCRIBED_BY_THE_NUMBERS else [_traits(model), scales]
    traits += source.new_token_ids
    return xxhash.xxh3_128_hexdigest(json.dumps([numbers, rope, weights, *traits]).encode())


def check_base(source: ModelSource, cache: Path | None) -> None:
    """Refuse our own adapter on another base than it was trained on. PEFT's do not say which that was."""
    adapter, base = source.adapter, source.base
    if adapter is None or base is None:
        return
    if trained_on := adapter.notes.base_fingerprint:
        has_changed = fingerprint(base, describe_model(base), 0, cache) != trained_on
    else:  # An adapter of version 0.1 that has left its run knows only its base's config.
        noted = adapter.notes.config.get("text_config") or adapter.notes.config
        keys = noted.keys() & base.text_config.keys() - {*_NOTES_IN_A_CONFIG, *_CHANGED_BY_AN_EXPORT}
        has_changed = any(noted[key] != base.text_config[key] for key in keys)
    if has_changed:
        raise NemoLiteError(
            f"{base.name} is not the model that the adapter {adapter.name} was trained on: its weights or "
            f"its config have changed. Set base_model_name_or_path in the adapter's {ADAPTER_CONFIG} to that "
            "model, or use the merged model of the adapter's run."
        )


def weight_hashes(source: ModelSource, cache: Path | None) -> list[Any]:
    """The identity of the stored weights, with an adapter's and with what says how to apply it."""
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


def _traits(description: Any) -> Any:
    """The fields that differ from their defaults, so that a field added later changes no fingerprint."""
    if not is_dataclass(description):
        return [_traits(each) for each in description] if isinstance(description, tuple) else description
    values = {
        each.name: getattr(description, each.name)
        for each in fields(description)
        if getattr(description, each.name) != each.default
    }
    return {name: _traits(value) for name, value in values.items() if name not in _NOT_TRAITS}


def differing_traits(first: Architecture, second: Architecture) -> list[str]:
    """What keeps one model's weights from running in the other's layers."""
    irrelevant = ("context_length", "init_std", "pad_token_id", "carried", "spelling", "prefix")
    names = (each.name for each in fields(first) if each.compare and each.name not in irrelevant)
    return [name for name in names if getattr(first, name) != getattr(second, name)]
