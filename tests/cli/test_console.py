import io
from contextlib import redirect_stdout

import pytest

from nemo_lite.support import console


@pytest.mark.parametrize(
    ("encoding", "shown"), [("ascii", r"caf\xe9 \u6e56"), ("latin-1", r"café \u6e56"), ("utf-8", "café 湖")]
)
def test_text_that_the_output_cannot_encode_is_spelled_out(encoding, shown):
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding)) as output:
        console.info("café 湖")
    assert output.buffer.getvalue().decode(encoding) == shown + "\n"
