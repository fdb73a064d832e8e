"""Make a run's template options the defaults of its chat template, so that servers prompt alike."""

import json
from typing import Any

from nemo_lite.hf.side_files import PROCESSOR_TEMPLATE, TOKENIZER_CONFIG, dump_json

_FILES_WITH_A_TEMPLATE = (TOKENIZER_CONFIG, PROCESSOR_TEMPLATE, "processor_config.json")


def with_template_defaults(files: dict[str, bytes], options: dict[str, Any]) -> dict[str, bytes]:
    """A model's side files, with the options in every template among them. A caller's value still wins."""
    if not options:
        return files
    lines, edited = "".join(_default(name, value) for name, value in options.items()), dict(files)

    def with_defaults(stored: Any) -> Any:
        if isinstance(stored, list):  # A tokenizer with several templates lists them with their names.
            return [entry | {"template": with_defaults(entry["template"])} for entry in stored]
        if isinstance(stored, dict):
            return {name: with_defaults(template) for name, template in stored.items()}
        return lines + stored.removeprefix(lines)

    for name, content in files.items():
        if name.endswith(".jinja"):
            edited[name] = with_defaults(content.decode()).encode()
        elif name in _FILES_WITH_A_TEMPLATE and (config := json.loads(content)).get("chat_template"):
            edited[name] = dump_json(config | {"chat_template": with_defaults(config["chat_template"])})
    return edited


def _default(name: str, value: Any) -> str:
    # transformers passes these two to every template, as None if the caller gave neither.
    is_unset = f"not {name}" if name in ("tools", "documents") else f"{name} is not defined"
    return f"{{% if {is_unset} %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"
