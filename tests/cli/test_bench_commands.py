import re

import pytest

from nemo_lite.bench import commands


def test_a_case_is_timed_at_each_size(cli):
    status, out, _ = cli("bench", "commands", "compare", "--sizes", "1", "2")
    assert status == 0
    assert re.findall(r"\| `compare` \| (\d) runs \| \d+\.\d \| no call \|", out) == ["2", "4"]


@pytest.mark.parametrize("name", ["kto", "grpo", "distill", "resume", "predict", "export"])
def test_the_inputs_suit_their_commands(cli, tmp_path, name):
    """A process for each would take minutes."""
    case = commands.CASES[name]
    assert cli(case.command, *case.arguments(tmp_path, case.count))[0] == 0
