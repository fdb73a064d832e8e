import json

import pytest
import torch
import transformers

from nemo_lite.config.labels import LabelSpace
from nemo_lite.hf.export_files import describe_export
from nemo_lite.hf.tokenizer import TokenizerChanges
from tests.data.tokens.helpers import EOS, IM_END, Project, assistant, edit_json, trl_template, user


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def export(project, label_space, changes, dtype="float32"):
    project.settings()
    folder = project.folder / "hf"
    for name, content in describe_export(project.source, label_space, changes, dtype).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def read(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("dtype_key", ["torch_dtype", "dtype"])
def test_only_what_the_run_changed_differs_from_the_source(project, dtype_key):
    source = project.model(rope_theta=5e5)
    (source / "config.json").write_text(
        (source / "config.json").read_text().replace("torch_dtype", dtype_key)
    )
    for name in "spiece.model", "tokenizer.model.v3", "qwen.tiktoken", "tekken.json", "own_vocab.txt":
        (source / name).write_text(name)
    folder = export(project, None, TokenizerChanges(stop_token_ids=(EOS,)), "bfloat16")
    assert read(folder / "config.json") == read(source / "config.json") | {dtype_key: "bfloat16"}
    assert {path.name for path in folder.iterdir()} == {path.name for path in source.iterdir()}
    for path in source.iterdir():
        assert path.name == "config.json" or (folder / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_a_base_model_given_a_template_stops_at_its_end_of_turn(project, has_generation_config):
    source, template = project.model(), project.folder / "new.jinja"
    template.write_text(trl_template("qwen2_5"))
    (source / "chat_template.jinja").unlink()
    edit_json(source / "tokenizer_config.json", chat_template="the old one")
    edit_json(source / "generation_config.json", eos_token_id=EOS, _from_model_config=True)
    if not has_generation_config:
        (source / "generation_config.json").unlink()
    data = project.prepare([{"messages": [user("Q"), assistant("A")]}], chat_template=str(template))
    folder = export(project, None, data.tokenizer_changes)
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == template.read_text()

    transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(source)
    (source / "model.safetensors").rename(folder / "model.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    output = model.generate(torch.tensor([[5, 6]]), max_new_tokens=5, sequence_bias=[[[IM_END], 100.0]])
    assert output.tolist() == [[5, 6, IM_END]]
    assert model.generation_config.eos_token_id == [EOS, IM_END]


@pytest.mark.parametrize(("ending", "end"), [("", IM_END), ("{{ eos_token }}", EOS), ("<|eos|>", EOS)])
def test_a_trained_end_token_reaches_the_files_that_llama_cpp_reads(project, ending, end):
    source = project.model(eos_token_id=EOS)
    edit_json(source / "tokenizer_config.json", eos_token="<|eos|>")
    (source / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<|eos|>"}}))
    template = trl_template("qwen2_5") + ending
    folder = export(project, None, TokenizerChanges(template, stop_token_ids=(EOS, IM_END)))
    assert read(folder / "config.json")["eos_token_id"] == end
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert tokenizer.eos_token_id == end


def test_a_classifier_scores_the_same_alone_and_padded(project):
    source = project.model(pad_token_id=EOS)
    edit_json(source / "tokenizer_config.json", pad_token="<|eos|>")
    (source / "special_tokens_map.json").write_text(json.dumps({"pad_token": {"content": "<|eos|>"}}))
    texts = ["a<|eos|>b<|eos|>", "a longer text"]
    data = project.prepare([{"text": texts[0], "label": "né"}, {"text": texts[1], "label": "ja"}], "seq_cls")
    folder = export(project, data.label_space, data.tokenizer_changes)
    config = transformers.AutoConfig.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert config.architectures == ["LlamaForSequenceClassification"]
    assert (config.id2label, config.label2id) == ({0: "ja", 1: "né"}, {"ja": 0, "né": 1})
    assert config.problem_type == "single_label_classification"
    assert tokenizer.pad_token_id == config.pad_token_id != EOS and len(tokenizer) == config.vocab_size
    assert not (folder / "generation_config.json").exists()

    model = transformers.AutoModelForSequenceClassification.from_config(config)
    ours = torch.from_numpy(data.train[0].sequences[0].tokens).long()[None]
    at_last_token = model.score(model.model(ours).last_hidden_state[0, -1])
    padded = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits[0]
    torch.testing.assert_close(padded, at_last_token)


@pytest.mark.parametrize("trusted", [False, True])
def test_the_config_names_code_only_if_that_is_exported(project, trusted):
    (project.model(auto_map={"AutoModel": "own.Model"}) / "own.py").touch()
    project.settings(model={"trust_remote_code": trusted})
    files = describe_export(project.source, None, TokenizerChanges(), "float32")
    assert ("own.py" in files) == ("auto_map" in json.loads(files["config.json"])) == trusted


def test_a_former_head_leaves_nothing_behind(project):
    project.model(head=["a", "b"], problem_type="single_label_classification", num_labels=2)
    reward = read(export(project, LabelSpace(None, ("LABEL_0",)), TokenizerChanges()) / "config.json")
    assert reward["id2label"] == {"0": "LABEL_0"} and not {"problem_type", "num_labels"} & reward.keys()
    language_model = read(export(project, None, TokenizerChanges()) / "config.json")
    assert language_model["architectures"] == ["LlamaForCausalLM"] and "id2label" not in language_model
