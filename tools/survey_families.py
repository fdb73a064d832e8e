"""Check one step of every causal family in the installed transformers, on `model.backend=transformers`.

survey_families.py [FAMILY...] [KEY=VALUE...]

Each family's default config is made tiny, and its gradients are compared with transformers' as in
`nemo-lite verify`. A line is printed for each: its verdict, and how its rows ran or why they did not.
"""

import json
import multiprocessing
import os
import shutil
import sys
import tempfile
import traceback
from collections import Counter
from datetime import timedelta
from pathlib import Path
from typing import Any

import lightning
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import nemo_lite
from nemo_lite.backends.runtime import import_megatron
from nemo_lite.commands.verify.check import Check
from nemo_lite.config.parse import parse
from nemo_lite.hf.any_model.skeleton import auto_class
from nemo_lite.hf.any_model.small_config import small_config
from nemo_lite.hf.config_file import with_special_floats
from nemo_lite.hf.plain_torch import plain_delta_rules
from nemo_lite.hf.source import TINY_MODEL
from nemo_lite.launch.hardware import Hardware
from nemo_lite.launch.ranks import run_on_ranks

SECONDS, MOST_WEIGHTS, TOLERANCE = 90, 60_000_000, 1e-4
VOCABULARY, TOKENS = 320, {"pad_token_id": 256, "bos_token_id": 257, "eos_token_id": 258}
# Some default configs leave these open.
UNSET = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
ROWS = [
    {"prompt": "Name a bird.", "chosen": " A heron, grey and still.", "rejected": " A pike."},
    {"prompt": "2+2=", "chosen": "4", "rejected": "twenty-two"},
]


def with_our_tokens(config: dict[str, Any]) -> dict[str, Any]:
    config = {
        key: with_our_tokens(value) if isinstance(value, dict) else value for key, value in config.items()
    }
    for key, value in config.items():
        if str(key).startswith("vocab_size") and value:
            config[key] = VOCABULARY
        elif str(key).endswith(("token_id", "token_index")) and isinstance(value, int):
            config[key] = min(value, VOCABULARY - 1)
    heads = config.get("num_attention_heads") or 1
    for key, value in (
        UNSET | {"num_key_value_heads": heads, "head_dim": (config.get("hidden_size") or 0) // heads}
    ).items():
        if key in config and config[key] is None:
            config[key] = value
    # The BERT families are causal only as decoders, and the BART families only without their encoders.
    wanted = TOKENS | {"is_decoder": True, "is_encoder_decoder": False, "causal": True}
    return config | {key: value for key, value in wanted.items() if key in config}


def make_tiny(family: str, folder: Path) -> None:
    defaults = with_special_floats(
        json.loads(transformers.AutoConfig.for_model(family).to_json_string(use_diff=False))
    )
    config = transformers.CONFIG_MAPPING[family].from_dict(with_our_tokens(small_config(defaults)))
    with torch.device("meta"):
        if (size := auto_class(config).from_config(config).num_parameters()) > MOST_WEIGHTS:
            raise ValueError(f"it still has {size:,} weights")
    torch.manual_seed(0)
    model = auto_class(config).from_config(config, dtype=torch.float32, experts_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():  # A weight that starts at zero would hide a path.
            parameter.add_(0.02 * torch.randn_like(parameter))
    with plain_delta_rules(model):
        model(input_ids=torch.arange(40, 60)[None], use_cache=False).logits.sum().backward()
    shutil.copytree(TINY_MODEL, folder)
    model.save_pretrained(folder)


class Notes(lightning.Callback):
    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.text = " ".join(module.engine.network.rows.notes) or "Rows are packed."


def verdict(family: str, overrides: list[str], folder: Path) -> tuple[str, str]:
    try:
        make_tiny(family, folder / "model")
    except Exception as error:  # Anything may be wrong with a config that was cut down blindly.
        return "not tiny", f"{type(error).__name__}: {error}"
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    recipe = ["task=dpo", "model.backend=transformers", "trainer.accelerator=cpu", "output_dir=unused"]
    paths = [f"model.path={folder}/model", f"data.train={folder}/rows.jsonl", f"cache_dir={folder}/cache"]
    try:
        settings = parse(nemo_lite.load_config([*recipe, *paths, *overrides]))
        check, notes = Check.prepare(settings, Hardware.resolve(settings), folder), Notes()
        report = run_on_ranks(lambda: check(notes), check.hardware, timedelta(seconds=SECONDS))
    except nemo_lite.NemoLiteError as error:
        return "refused", str(error).replace(f"{folder}/", "")
    except Exception:
        return "FAILS", traceback.format_exc(limit=-2)[-500:]
    name, worst = report.worst[0]
    is_close = worst < TOLERANCE and report.errors.loss < TOLERANCE
    return (
        ("matches", f"{worst:.0e} {notes.text}")
        if is_close
        else ("DIFFERS", f"{worst:.0e} {name}; the whole norm {report.errors.norm:.0e}")
    )


def in_a_child(family: str, overrides: list[str], folder: Path) -> None:
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
    (folder / "verdict.json").write_text(json.dumps(verdict(family, overrides, folder)))


def main() -> None:
    import_megatron()
    # The children are forked, so that they need not import these.
    import nemo_lite.model.any_model.network
    import nemo_lite.training.module
    import nemo_lite.training.trainer  # noqa: F401

    overrides = [argument for argument in sys.argv[1:] if "=" in argument]
    families = [argument for argument in sys.argv[1:] if "=" not in argument]
    counts: Counter[str] = Counter()
    for family in families or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with tempfile.TemporaryDirectory() as scratch:
            arguments = family, overrides, Path(scratch)
            child = multiprocessing.get_context("fork").Process(target=in_a_child, args=arguments)
            child.start()
            child.join(SECONDS)
            child.kill()
            written = Path(scratch, "verdict.json")
            kind, detail = json.loads(written.read_text()) if written.exists() else ("FAILS", "no result")
        counts[kind] += 1
        print(f"{family}: {kind}: {' '.join(detail.split())[:500]}", flush=True)
    print(f"transformers {transformers.__version__}: {dict(counts)}")


if __name__ == "__main__":
    main()
