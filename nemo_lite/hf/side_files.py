"""A model's small files: those of its tokenizer and its processor, and its generation config."""

import json
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from nemo_lite.config.schema import ModelSettings
from nemo_lite.support.errors import NemoLiteError

GENERATION_CONFIG, TOKENIZER_CONFIG = "generation_config.json", "tokenizer_config.json"
TEMPLATE_FILE, PROCESSOR_TEMPLATE = "chat_template.jinja", "chat_template.json"
TEKKEN = "tekken.json"
# A tokenizer needs one of these, which hold its vocabulary.
VOCABULARIES = [
    *("tokenizer.json", "tokenizer.*.json", "*.tokenizer", "tekken*.json", "*.tiktoken"),
    *("*.model", "tokenizer.model.*", "*.spm", "vocab.json", "vocab.txt", "vocab-*.json"),
]
_OLDER_TOKEN_LISTS = ["special_tokens_map.json", "added_tokens.json"]
SIDE_FILES = [
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    *VOCABULARIES,
    *_OLDER_TOKEN_LISTS,
    *("merges.txt", "*.vocab", "bpe.codes", "dict.txt"),
    *("emoji.json", "byte_maps.json", "normalizer.json"),
    "tokenization*.py",  # It is copied, and runs only with model.trust_remote_code.
    "chat_template*.jinja",
    "additional_chat_templates/*.jinja",
    # A model with a vision or an audio encoder has a processor, which the export must keep.
    PROCESSOR_TEMPLATE,
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
]


def side_patterns(model: ModelSettings) -> list[str]:
    # A tokenizer with its own code names its files freely. An export copies these, but never removes them.
    others = ["tokenizer*", "*vocab*.txt", "*vocab*.json", "*.bpe"]
    return [*SIDE_FILES, *others, *(["*.py"] if model.trust_remote_code else [])]


def read_side_files(folder: Path, model: ModelSettings) -> dict[str, bytes]:
    paths = [path for pattern in side_patterns(model) for path in sorted(folder.glob(pattern))]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths if path.is_file()}


def with_own_tokenizer(base: dict[str, bytes], own: dict[str, bytes]) -> dict[str, bytes]:
    """An adapter's files, and those of its base that would not override a part of the adapter's tokenizer."""
    replaced = ["*chat_template*"] if TOKENIZER_CONFIG in own else []
    if {TOKENIZER_CONFIG, "tokenizer.json"} <= own.keys():
        replaced += [*_OLDER_TOKEN_LISTS, TEKKEN]
    return {name: content for name, content in base.items() if not matches_any(name, replaced)} | own


def matches_any(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def correct_tokenizer_class(files: dict[str, bytes], folder: Path) -> bool:
    """DeepSeek's byte-level tokenizers claim to be Llama's, a class that would drop their spaces.

    transformers 5.17 corrects that only for known hub names, so neither a folder nor an export gets it.
    This edits `files`, and returns whether it had to.
    """
    if b'"LlamaTokenizer' not in files.get(TOKENIZER_CONFIG, b"") or "tokenizer.json" not in files:
        return False
    config = parse_json(files[TOKENIZER_CONFIG], folder / TOKENIZER_CONFIG)
    decoder = parse_json(files["tokenizer.json"], folder / "tokenizer.json").get("decoder")
    if is_wrong := '"ByteLevel"' in json.dumps(decoder) and "auto_map" not in config:
        files[TOKENIZER_CONFIG] = dump_json(config | {"tokenizer_class": "PreTrainedTokenizerFast"})
    return is_wrong


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(path.read_bytes(), path)


def parse_json(content: bytes, path: Path) -> dict[str, Any]:
    try:
        return json.loads(content)
    except ValueError as error:
        raise NemoLiteError(f"{path} is not valid JSON: {error}.") from None


def dump_json(content: dict[str, Any]) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()
