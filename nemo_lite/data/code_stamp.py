"""The identity of the code that fills the row and token caches, so that a change to it renews them."""

from functools import cache
from importlib.metadata import version
from pathlib import Path

from nemo_lite.hf import source, tokenizer
from nemo_lite.support.cache import file_hash, hash_of


@cache
def code_stamp() -> str:
    # The files are found from this one and from imported modules, so a move cannot leave any out.
    files = [*sorted(Path(__file__).parent.rglob("*.py")), Path(source.__file__), Path(tokenizer.__file__)]
    return hash_of([version("transformers"), version("tokenizers"), *map(file_hash, files)])
