"""Under every template that TRL ships, each turn is trained after the prompt that a server would send."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from nemo_lite.data.tokens.chat import ChatTemplate
from nemo_lite.data.tokens.conversation_tokens import ConversationTokenizer
from nemo_lite.data.tokens.report import REFUSED, Finding
from nemo_lite.data.tokens.tokenizer import TextTokenizer
from nemo_lite.data.values import RowFault
from nemo_lite.hf.source import TINY_MODEL
from nemo_lite.support.errors import NemoLiteError
from tests.data.tokens.helpers import DAY, TRL_TEMPLATES, assistant, user

# These take a message only as a list of parts.
FOR_IMAGES = re.compile(r"idefics|llava|smolvlm(_training)?$")
MARKER = r"<[|\uff5c][^<>\s]+>|<\w+\|>|</?(?:think|tool_call)>|<\w+_of_\w+>|</assistant>"
FUNCTION = {"name": "depth", "arguments": {"lake": "GARDA"}}
CALL = assistant("", tool_calls=[{"id": "123456789", "type": "function", "function": FUNCTION}])
RESULT = {"role": "tool", "content": "RESULT", "tool_call_id": "123456789", "name": "depth"}
CHATS = {
    "turns": [user("ASK"), assistant("FIRST"), user("ASK"), assistant("SECOND")],
    "reasoning": [user("ASK"), assistant("FIRST", reasoning_content="THOUGHT")],
    "call": [user("ASK"), CALL, RESULT, CALL, RESULT, assistant("SECOND")],
}
WORDS = "ASK|RESULT|THOUGHT|FIRST|SECOND|GARDA"
TRAINED = {"turns": ["FIRST", "SECOND"], "reasoning": ["THOUGHT FIRST"], "call": ["GARDA", "GARDA", "SECOND"]}


def tokenizer_for(text):
    core = Tokenizer.from_file(str(TINY_MODEL / "tokenizer.json"))
    core.add_special_tokens(sorted(set(re.findall(MARKER, text))))
    tokenizer = TextTokenizer(SimpleNamespace(vocab_size=core.get_vocab_size(), stop_token_ids=set()))
    tokenizer.pretrained = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<|bos|>", eos_token="<|eos|>"
    )
    return tokenizer


def turns_of(sequences, tokenizer):
    """The text before each run of targets, the run's text, and its last token."""
    for ids, is_target in sequences:
        for start, stop in np.flatnonzero(np.diff(is_target, prepend=False, append=False)).reshape(-1, 2):
            yield *map(tokenizer.pretrained.decode, (ids[:start], ids[start:stop])), ids[stop - 1]


def check(template, kind, messages):
    conversations = ConversationTokenizer(template, last_turn=False, may_split=True)
    sequences = conversations.with_targets(messages, {}, None)
    if conversations.findings & REFUSED:
        # A row is refused only if a part of it is missing where it belongs.
        prompt = template.render(messages[:-1], {}, generation_prompt=True)
        if kind == "call":
            assert not (
                "GARDA" in prompt and "RESULT" in prompt and "GARDA" in template.render(messages[:2], {})
            )
        else:
            whole = template.render(messages, {})
            assert kind == "reasoning" and not ("THOUGHT" in whole and whole.startswith(prompt))
        return
    turns = list(turns_of(sequences, template.tokenizer))
    assert [" ".join(re.findall(WORDS, reply)) for _, reply, _ in turns] == TRAINED[kind]
    for index, (prompt, reply, last) in zip((1, 3, 5), turns, strict=False):
        assert prompt == template.render(messages[:index], {}, generation_prompt=True)
        assert last in template.stop_ids | template.tokenizer.stop_ids
        assert Finding.END_IS_NO_TOKEN not in conversations.findings
        turn = prompt.rpartition("RESULT" if "RESULT" in prompt else "ASK")[2] + reply
        before_answer = re.split("FIRST|SECOND|GARDA", turn)[0]
        tags = re.findall(r"</?think>|<\|channel>|<channel\|>", before_answer)
        assert tags in ([], ["</think>"], ["<think>", "</think>"], ["<|channel>", "<channel|>"])
        whole = template.render_closed(messages[: index + 1], {})
        if whole.startswith(prompt) and whole.count("</think>") == (prompt + reply).count("</think>"):
            assert whole.startswith(prompt + reply)


@pytest.mark.parametrize("path", sorted(TRL_TEMPLATES.glob("*.jinja")), ids=lambda path: path.stem)
def test_each_turn_follows_its_served_prompt_and_ends_at_a_stop(path):
    text = path.read_text()
    template = ChatTemplate(tokenizer := tokenizer_for(text), text, {}, DAY)
    if FOR_IMAGES.match(path.stem):
        with pytest.raises((NemoLiteError, RowFault)):
            check(template, "turns", CHATS["turns"])
        return
    option = template.thinking_option
    for options in [{option: True}, {option: False}] if option else [{}]:
        template = ChatTemplate(tokenizer, text, options, DAY)
        for kind, messages in CHATS.items():
            try:
                check(template, kind, messages)
            except (
                RowFault
            ) as fault:  # Some templates fail at a tool's result, and DeepSeek's may hide a call.
                assert kind == "call"
                assert "fails on" in str(fault) or path.stem.startswith("deepseek")
