"""The files of an export other than its weights.

They are the source's own, edited only where the run changed something. Saving them through transformers 5
would rename their keys, and transformers 4 would then lose `rope_theta` and fail on the tokenizer.
"""

import json
import re
from typing import Any

from nemo_lite.config.labels import LabelSpace
from nemo_lite.hf.config_file import eos_ids, with_known_type
from nemo_lite.hf.side_files import (
    GENERATION_CONFIG,
    PROCESSOR_TEMPLATE,
    TEMPLATE_FILE,
    TOKENIZER_CONFIG,
    dump_json,
)
from nemo_lite.hf.source import ModelSource
from nemo_lite.hf.template_defaults import with_template_defaults
from nemo_lite.hf.tokenizer import TokenizerChanges

_SPECIAL_TOKENS = "special_tokens_map.json"
_HEAD_KEYS = ("id2label", "label2id", "problem_type", "num_labels", "_num_labels")


def describe_export(
    source: ModelSource, label_space: LabelSpace | None, changes: TokenizerChanges, dtype: str
) -> dict[str, bytes]:
    """Each file's content by its name in the export. `label_space` is None for a language model."""
    files = _tokenizer_files(source, changes)
    config = _config(source, label_space, changes, dtype)
    if label_space is None:
        files[GENERATION_CONFIG] = _generation_config(source, changes)
        _declare_end_token(files, config, changes.stop_token_ids)
    return files | {"config.json": dump_json(config)}


def _declare_end_token(files: dict[str, bytes], config: dict[str, Any], trained: tuple[int, ...]) -> None:
    """llama.cpp never reads generation_config.json. It stops at the tokenizer's EOS, or else the config's."""
    tokenizer_config = json.loads(files.get(TOKENIZER_CONFIG, b"{}"))
    added = json.loads(files.get("tokenizer.json", b"{}")).get("added_tokens", [])
    names = {int(id_): token for id_, token in tokenizer_config.get("added_tokens_decoder", {}).items()}
    names = {id_: _text(token) for id_, token in (names | {token["id"]: token for token in added}).items()}
    old_eos = _text(tokenizer_config.get("eos_token"))
    template = "".join(text.decode() for name, text in files.items() if name.endswith(".jinja"))
    template = template or str(tokenizer_config.get("chat_template"))
    ends = [id_ for id_ in trained if id_ in names]
    # A template that writes the old EOS is made for it, and would give other text if `eos_token` changed.
    if "eos_token" in template or (old_eos and old_eos in template):
        ends = [id_ for id_ in ends if names[id_] == old_eos]
    if not ends:
        return
    # Plain rows and tool calls may end in other tokens than the usual turn, which the template writes most.
    end = max(ends, key=lambda id_: template.count(names[id_]))
    _set_special_token(files, "eos_token", names[end])
    if end not in (known := eos_ids(config)):
        config["eos_token_id"] = [end, *known] if isinstance(config.get("eos_token_id"), list) else end


def _config(
    source: ModelSource, label_space: LabelSpace | None, changes: TokenizerChanges, dtype: str
) -> dict[str, Any]:
    config = {key: value for key, value in source.config.items() if key not in _HEAD_KEYS}
    if not source.trust_remote_code:  # The map would name code that is not exported.
        config.pop("auto_map", None)
        config = with_known_type(config)
    for key in [key for key in ("torch_dtype", "dtype") if key in config] or ["torch_dtype"]:
        config[key] = dtype
    config["architectures"] = [_class_name(source, has_head=label_space is not None)]
    if label_space:
        config["id2label"] = {str(index): name for index, name in enumerate(label_space.names)}
        config["label2id"] = {name: index for index, name in enumerate(label_space.names)}
        if label_space.problem_type:
            config["problem_type"] = label_space.problem_type
    if changes.pad_token_id is not None:
        config["pad_token_id"] = changes.pad_token_id
        if config.get("text_config"):  # A classifier with a vision encoder reads this one.
            config["text_config"] = config["text_config"] | {"pad_token_id": changes.pad_token_id}
    return config


def _class_name(source: ModelSource, has_head: bool) -> str:
    """Serving engines choose their code by this name, which does not always end in ForCausalLM."""
    from transformers.models.auto import modeling_auto as auto

    names = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if has_head:
        names = auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    elif source.config.get("text_config"):
        names = names | auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    model_type = source.config["model_type"]
    stated = (source.config.get("architectures") or [model_type.capitalize()])[0]
    family = re.sub(r"(For[A-Z]\w+|Model)$", "", stated)
    if model_type in names:
        return names[model_type]
    if not has_head and stated.endswith(("LMHeadModel", "Generation")):
        return stated
    return family + ("ForSequenceClassification" if has_head else "ForCausalLM")


def _generation_config(source: ModelSource, changes: TokenizerChanges) -> bytes:
    original = source.side_files.get(GENERATION_CONFIG)
    token_keys = ("bos_token_id", "eos_token_id", "pad_token_id")
    from_model = {key: source.config[key] for key in token_keys if source.config.get(key) is not None}
    config = source.side_json(GENERATION_CONFIG) if original else from_model
    known = eos_ids(config)
    if set(changes.stop_token_ids) <= set(known):
        return original or dump_json(config)
    known = known or eos_ids(from_model)
    config["eos_token_id"] = list(dict.fromkeys([*known, *changes.stop_token_ids]))
    # With this flag transformers may rebuild the settings from config.json, which has the old EOS.
    config.pop("_from_model_config", None)
    return dump_json(config)


def _tokenizer_files(source: ModelSource, changes: TokenizerChanges) -> dict[str, bytes]:
    files = {name: content for name, content in source.side_files.items() if name != GENERATION_CONFIG}
    if changes.chat_template is not None:
        templates = (".jinja", PROCESSOR_TEMPLATE)
        files = {name: content for name, content in files.items() if not name.endswith(templates)}
        files[TEMPLATE_FILE] = changes.chat_template.encode()
        for name in TOKENIZER_CONFIG, "processor_config.json":
            if "chat_template" in (config := json.loads(files.get(name, b"{}"))):
                files[name] = dump_json(config | {"chat_template": changes.chat_template})
    if shown := set(source.new_token_ids) - {*changes.stop_token_ids, changes.pad_token_id}:
        _make_ordinary(files, shown)
    if changes.pad_token is not None:
        _set_special_token(files, "pad_token", changes.pad_token)
    return with_template_defaults(files, changes.template_options)


def _make_ordinary(files: dict[str, bytes], ids: set[int]) -> None:
    """Servers decode with `skip_special_tokens`, which would drop the new tokens that the model writes."""
    tokenizer, config = json.loads(files["tokenizer.json"]), json.loads(files[TOKENIZER_CONFIG])
    listed = [(int(id_), token) for id_, token in config.get("added_tokens_decoder", {}).items()]
    for id_, token in [*listed, *((token["id"], token) for token in tokenizer["added_tokens"])]:
        if id_ in ids:
            token["special"] = False
    files |= {"tokenizer.json": dump_json(tokenizer), TOKENIZER_CONFIG: dump_json(config)}


def _set_special_token(files: dict[str, bytes], role: str, token: str) -> None:
    # Where both files name the token, either may win, depending on the version of transformers.
    for name in {TOKENIZER_CONFIG} | ({_SPECIAL_TOKENS} & files.keys()):
        config = json.loads(files.get(name, b"{}"))
        if _text(config.get(role)) != token:
            files[name] = dump_json(config | {role: token})


def _text(token: Any) -> Any:
    """A tokenizer's files spell a token as its text, or as an object that holds it."""
    return token["content"] if isinstance(token, dict) else token
