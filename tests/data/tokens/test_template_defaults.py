"""An export's chat template has the run's options as its defaults, however the template is stored."""

import json

import pytest
from transformers import AutoTokenizer

from nemo_lite.hf.export_files import describe_export
from nemo_lite.support.files import write_files
from tests.data.tokens.helpers import TRL_TEMPLATES, assistant, edit_json, trl_template, user

OFF = "assistant\n<think>\n\n</think>\n\n"
TOOLS = [{"type": "function", "function": {"name": "depth"}}]


@pytest.mark.parametrize("stored", ["file", "named files", "config", "list", "processor", "option"])
def test_the_runs_options_are_the_defaults_and_a_caller_overrides_them(project, stored):
    template, options = trl_template("qwen3"), {"chat_template_kwargs": {"enable_thinking": False}}
    model = project.model(template)
    if stored == "named files":
        write_files(model, {"additional_chat_templates/tool_use.jinja": template.encode()})
    elif stored != "file":
        (model / "chat_template.jinja").unlink()
    if stored in ("config", "list"):
        named = [{"name": name, "template": template} for name in ("default", "tool_use")]
        edit_json(model / "tokenizer_config.json", chat_template=template if stored == "config" else named)
    elif stored == "processor":
        (model / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    elif stored == "option":
        options["chat_template"] = str(TRL_TEMPLATES / "qwen3.jinja")
    data = project.prepare([{"messages": [user("Q"), assistant("A")]}], **options)
    files = describe_export(project.source, None, data.tokenizer_changes, "float32")
    write_files(project.folder / "export", files)
    tokenizer = AutoTokenizer.from_pretrained(project.folder / "export")
    if stored == "processor":
        tokenizer.chat_template = json.loads(files["chat_template.json"])["chat_template"]

    def prompt(**given):
        return tokenizer.apply_chat_template([user("Q")], add_generation_prompt=True, tokenize=False, **given)

    assert prompt() == "<|im_start|>user\nQ<|im_end|>\n<|im_start|>" + OFF and prompt(tools=TOOLS).endswith(
        OFF
    )
    assert prompt(enable_thinking=True) == "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
