"""What the data path reads from a model's folder."""

import json

import pytest

from nemo_lite.hf.tokenizer import load_tokenizer
from nemo_lite.support.errors import NemoLiteError
from tests.data.tokens.helpers import assistant, edit_json, user

IDS = [{"prompt": [1], "completion": [2] * 3000}, {"prompt": [1], "completion": [2]}]


@pytest.mark.parametrize(
    ("config", "vocab_size", "context"),
    [
        ({"model_type": "gpt2", "vocab_size": 300, "n_positions": 64}, 300, 64),
        ({"model_type": "gpt2"}, 50257, 1024),
        ({"model_type": "gemma3", "text_config": {"hidden_size": 64}}, 262208, 131072),
        ({"model_type": "unheard_of", "text_config": {"vocab_size": 9, "max_seq_len": 77}}, 9, 77),
        ({"model_type": "mamba", "vocab_size": 300}, 300, None),
    ],
)
def test_the_sizes_of_any_config(project, config, vocab_size, context):
    (project.model() / "config.json").write_text(json.dumps(config))
    data = project.prepare(IDS)
    assert (project.source.vocab_size, project.source.context_length) == (vocab_size, context)
    assert len(data.train) == (1 if context and context < 3000 else 2)
    assert data.max_length == (context or 3002)


def test_a_default_context_binds_only_without_rope(project):
    path = project.model() / "config.json"
    path.write_text(json.dumps({"model_type": "llama"}))
    assert len(project.prepare(IDS, max_length=4096).train) == 2
    path.write_text(json.dumps({"model_type": "gpt2"}))
    with pytest.raises(NemoLiteError, match="context of 1024"):
        project.prepare(IDS, max_length=4096)


def test_a_processors_files_are_kept_and_its_template_serves(project):
    folder = project.model()
    template = folder / "chat_template.jinja"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    (folder / "preprocessor_config.json").write_text('{"size": 8}')
    template.unlink()
    data = project.prepare([{"messages": [user("Q"), assistant("A")]}])
    assert project.targets(data.train[0]) == ["A<|im_end|>"]
    assert project.source.side_files["preprocessor_config.json"] == b'{"size": 8}'


def test_a_byte_level_tokenizer_that_claims_llamas_class_keeps_its_spaces(project):
    import transformers

    edit_json(project.model() / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    project.settings()
    assert transformers.LlamaTokenizer.from_pretrained(project.source.folder).tokenize("a b") != [
        "a",
        "Ġ",
        "b",
    ]
    assert load_tokenizer(project.source).tokenize("a b") == ["a", "Ġ", "b"]
    assert project.source.side_json("tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"


@pytest.mark.parametrize(("rows", "grown"), [(262, 264), (300, 300)])
def test_new_tokens_take_the_next_free_ids(project, rows, grown):
    listed = {"261": {"content": "<|only_here|>", "special": True}}
    edit_json(project.model(vocab_size=rows) / "tokenizer_config.json", added_tokens_decoder=listed)
    tokens = ["<a>", "<|eos|>", "<b>", "<a>"]
    data = project.prepare([{"text": "<b>x<|only_here|><a>"}], model={"new_tokens": tokens})
    assert data.train[0].sequences[0].tokens.tolist() == [257, 263, 120, 261, 262, 258]
    assert (project.source.new_token_ids, project.source.vocab_size) == ((262, 263), grown)
    assert load_tokenizer(project.source).decode([262, 120], skip_special_tokens=True) == "x"
    assert "1 of model.new_tokens are in the tokenizer already" in data.warnings[0]
