"""The rules of the package's structure that import-linter cannot check."""

import ast
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import nemo_lite
from nemo_lite import NemoLiteError
from nemo_lite.backends.runtime import Runtime, import_megatron
from nemo_lite.families.layers import Attention, Scores

import_megatron()
from nemo_lite.backends import megatron_private, torch_attention, torch_layers  # noqa: E402

PACKAGE = Path(nemo_lite.__file__).parent
HOMES = {"megatron": "backends/megatron_private.py", "lightning": "training/lightning_private.py"}


def private_names(tree):
    """The attributes that a file reads, and the names that it imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not ast.unparse(node).startswith(("torch.", "tl.")):
            yield node.attr
        elif isinstance(node, ast.ImportFrom):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("library", HOMES)
def test_a_librarys_private_names_are_used_in_one_file(library):
    import lightning
    import megatron.core

    root = Path({"megatron": megatron.core, "lightning": lightning}[library].__file__).parent
    theirs = "\n".join(path.read_text() for path in root.rglob("*.py"))
    users = {}
    for path in PACKAGE.rglob("*.py"):
        tree = ast.parse(path.read_text())
        stored = (node for node in ast.walk(tree) if isinstance(getattr(node, "ctx", None), ast.Store))
        own = {ast.unparse(node).removeprefix("self.") for node in stored}
        own |= {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.ClassDef)}
        for name in set(private_names(tree)) - own:
            is_private = name.startswith("_") and not name.startswith("__")
            if is_private and any(
                form.format(name) in theirs for form in ("def {}(", "class {}", "self.{} =", "\n{} =")
            ):
                users.setdefault(str(path.relative_to(PACKAGE)), []).append(name)
    assert set(users) - {*HOMES.values()} == set(), users
    assert HOMES[library] in users


def test_a_patch_whose_target_is_missing_fails_at_once(monkeypatch):
    groups = SimpleNamespace(collection=SimpleNamespace(tp=None))
    megatron_private.Patches(Runtime("cpu", "torch", "fp32"), groups)
    monkeypatch.delattr(megatron_private.random, "_get_cuda_rng_state")
    with pytest.raises(AttributeError, match="has no _get_cuda_rng_state to patch"):
        megatron_private.Patches(Runtime("cpu", "torch", "fp32"), groups)


def test_a_kernel_never_gets_a_trait_that_it_does_not_declare():
    class Unscaled(torch_attention.PlainAttention):
        traits = frozenset()

    backend = torch_layers.torch_backend(torch.device("cpu"), torch.float32)
    plain, scaled = (Attention(4, 2, 16, None, scores) for scores in (Scores(), Scores(scale=0.3)))
    both = replace(backend, attention_kernels=lambda _: [Unscaled, torch_attention.PlainAttention])
    assert (both.kernels_for(plain), both.kernels_for(scaled)) == (
        [Unscaled],
        [torch_attention.PlainAttention],
    )
    with pytest.raises(NemoLiteError, match=r"no attention kernel for \['scale'\]"):
        replace(backend, attention_kernels=lambda _: [Unscaled]).kernels_for(scaled)


def test_the_root_holds_only_the_public_names():
    assert {path.name for path in PACKAGE.glob("*.py")} == {"__init__.py", "plugins.py"}
