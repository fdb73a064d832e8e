"""The identity of the code that fills the row and token caches, so that a change to it renews them."""

from functools import cache
from importlib.metadata import version
from pathlib import Path

from nemo_lite import hf
from nemo_lite.support.cache import file_hash, hash_of


@cache
def code_stamp() -> str:
    folders = Path(__file__).parent, Path(hf.__file__).parent
    files = [file for folder in folders for file in sorted(folder.rglob("*.py"))]
    return hash_of([version("transformers"), version("tokenizers"), *map(file_hash, files)])
