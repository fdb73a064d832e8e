"""Hydra composition: the packaged `conf/`, a user's folder and overrides in, a `DictConfig` out."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from nemo_lite.errors import NemoLiteError

_PACKAGE = Path(__file__).parents[1]
# A wheel carries conf/ inside the package; a checkout has it beside the package.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

_FULL_RATES = {"sft": 2e-5, "dpo": 1e-6, "kto": 1e-6, "reward": 1e-5, "seq_cls": 5e-5}
_LORA_RATES = {"sft": 2e-4, "dpo": 1e-5, "kto": 1e-5, "reward": 1e-4, "seq_cls": 3e-4}
_TINY_MODEL_RATE = 3e-3  # random weights would not move at a fine-tuning rate


def _default_lr(task: str, peft: str, model_path: str | None) -> float:
    if model_path is None:
        return _TINY_MODEL_RATE
    return (_LORA_RATES if peft == "lora" else _FULL_RATES).get(task, 0.0)


OmegaConf.register_new_resolver("nemo_lite.default_lr", _default_lr, replace=True)


def load_config(overrides: Sequence[str] = (), config_dir: str | Path | None = None) -> DictConfig:
    """Compose a config from command-line style overrides, with no Hydra run active.

    `config_dir` adds a folder of the caller's own groups, as `--config-dir` does.
    """
    if isinstance(overrides, str):
        raise NemoLiteError(f"overrides is a list of strings, such as {overrides.split()}.")
    search_path = create_config_search_path(str(CONF_DIR))
    if config_dir is not None:
        check_config_dir(Path(config_dir))
        search_path.prepend("command-line", f"file://{Path(config_dir).resolve()}", anchor="schema")
    with plain_config_errors():
        check_overrides(overrides)
        # Unlike hydra.compose, a loader of our own also works inside the caller's Hydra app.
        config = ConfigLoaderImpl(search_path).load_configuration(
            "config", list(overrides), RunMode.RUN, from_shell=False
        )
    with open_dict(config):
        del config["hydra"]
    return config


def check_config_dir(folder: Path) -> None:
    if not folder.is_dir():
        raise NemoLiteError(f"The config folder {folder} does not exist.")
    if folder.resolve() == CONF_DIR.resolve():
        return
    for file in sorted(folder.rglob("*.yaml")):
        if (CONF_DIR / file.relative_to(folder)).exists():
            raise NemoLiteError(
                f"{file} has the name of a packaged config, which Hydra would take instead. Rename it; "
                "to rerun a saved config, use --config-path DIR --config-name config."
            )
    for file in folder.rglob("*.yml"):
        raise NemoLiteError(f"Hydra reads only .yaml files: rename {file}.")


def check_overrides(overrides: Sequence[str]) -> None:
    for override in OverridesParser.create().parse_overrides(list(overrides)):
        if override.key_or_group == "loss" and isinstance(override.value(), list):
            raise NemoLiteError(
                f"{override.input_line} would keep only the last loss. "
                "For several, use loss=mix '+loss.weights={sigmoid:1.0,hinge:0.5}'."
            )


@contextmanager
def plain_config_errors() -> Iterator[None]:
    """Reword Hydra's and OmegaConf's errors, whose advice to add a `+` is mostly wrong here."""
    try:
        yield
    except MissingConfigException as error:
        choices = [name for name in error.options or [] if name != "default"]
        advice = f" The choices are: {', '.join(choices)}." if choices else ""
        raise NemoLiteError(f"There is no config '{error.missing_cfg_file}'.{advice}") from None
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise NemoLiteError(_reword(error)) from None


def _reword(error: Exception) -> str:
    from nemo_lite.config.parse import unknown_key_message

    if unknown := re.match(r"Could not override '([^']+)'\.\nTo append", str(error)):
        return unknown_key_message(unknown[1])
    text = str(error) or str(error.__cause__)
    return " ".join(line.strip() for line in text.splitlines() if line and "_type=" not in line)
