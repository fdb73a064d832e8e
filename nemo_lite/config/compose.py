"""Compose a `DictConfig` with Hydra, from the packaged `conf/`, a user's files and the overrides."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Override
from hydra.core.utils import setup_globals
from hydra.errors import OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from nemo_lite.config.conf_folder import CONF_DIR, NAME_KEYS, ONE_CHOICE_GROUPS, choices_of, packaged
from nemo_lite.config.messages import plain_config_errors
from nemo_lite.config.migrate import add_missing_keys
from nemo_lite.config.run_file import RunFile
from nemo_lite.config.schema import GenerateSettings
from nemo_lite.config.task_specs import TASKS, generation_default
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError

_TINY_MODEL_RATE = 3e-3  # Random weights would hardly move at a fine-tuning rate.

_NUMBER_IN_A_LIST = re.compile(r"(?<![^\[,])[-+\d.][-+\d._eE]*(?![^\],])")


def _default_lr(task: str, peft: str, model_path: str | None) -> float:
    if model_path is None:
        return _TINY_MODEL_RATE
    if (spec := TASKS.get(task)) is None:
        return 0.0  # The schema refuses the task's name, with a better message than a resolver could give.
    return spec.lora_learning_rate if peft == "lora" else spec.learning_rate


def _default_generate(key: str, task: str, model_path: str | None) -> Any:
    return generation_default(key, task, model_path, GenerateSettings())


def _mix_beta(members: Any) -> float | None:
    return None if "simpo" in str(members) else 0.1


def _mix_smoothing(members: Any) -> float | None:
    """These two losses need smoothing by default. Null cannot stand for that: stored runs mean 0 by it."""
    names = [name for name in ("robust", "udpo") if name in str(members)]
    return packaged(f"loss/{names[0]}")["label_smoothing"] if names else None


for _resolver in (_default_lr, _default_generate, _mix_beta, _mix_smoothing):
    OmegaConf.register_new_resolver(f"nemo_lite.{_resolver.__name__[1:]}", _resolver, replace=True)


def load_config(overrides: Sequence[str] = (), config_dir: str | Path | None = None) -> DictConfig:
    """Compose a config from command-line style overrides, with no Hydra run active.

    One of them may be the path of a YAML file. `config_dir` adds a folder of the caller's own groups,
    as `--config-dir` does.
    """
    if isinstance(overrides, str):
        raise NemoLiteError(f"overrides is a list of strings, such as {overrides.split()}.")
    sources = ConfigSources(None if config_dir is None else Path(config_dir))
    with plain_config_errors():
        sources, overrides = sources.with_arguments(overrides)
        sources.check(OverridesParser.create().parse_overrides(overrides))
        # Unlike hydra.compose, a loader of our own also works inside the caller's Hydra app.
        config = sources.loader().load_configuration(sources.name, overrides, RunMode.RUN, from_shell=False)
        sources.warn_if_unused(overrides)
    if not OmegaConf.has_resolver("now"):
        setup_globals()
    with open_dict(config):
        del config["hydra"]
    return config


def quoted_if_needed(override: str) -> str:
    """Hydra's grammar wants quotes around a path such as `données (2).csv`, and a shell removes them."""
    key, equals, value = override.partition("=")
    try:
        OverridesParser.create().parse_overrides([override])
    except OverrideParseException:
        if not equals or not re.fullmatch(r"[+~]*[\w./@-]+", key, re.ASCII):
            raise NemoLiteError(f"{override} is not of the form KEY=VALUE.") from None
        # Such a value may be meant as a list, a sweep or an interpolation, which quotes would hide.
        if value.startswith(("[", "{")) or re.search(r"""[,"\\]|^'|\$\{""", value):
            raise NemoLiteError(
                f"{override} cannot be read. Close each bracket, and put text with unusual characters in "
                f"""quotes that the shell keeps: '{key}="a, b"', or in a list '{key}=["é","ü"]'."""
            ) from None
        return f'{key}="{value}"'
    if NAME_KEYS.fullmatch(key) and not re.search("""['"(]""", value):
        return key + equals + _NUMBER_IN_A_LIST.sub(_as_written, value)
    return override


def _as_written(name: re.Match[str]) -> str:
    """Hydra would read the folder `2026_01` as the number 202601, and the revision `1.10` as 1.1."""
    read = OverridesParser.create().parse_override(f"key={name[0]}").value()
    return name[0] if str(read) == name[0] else f"'{name[0]}'"


class _Loader(ConfigLoaderImpl):
    """Completes the composed config before the command line's values apply, so that these need no `+`."""

    def __init__(self, search_path: Any, sources: "ConfigSources") -> None:
        super().__init__(search_path)
        self._our_sources = sources

    def _compose_config_from_defaults_list(self, defaults: Any, repo: Any) -> DictConfig:
        config, sources = super()._compose_config_from_defaults_list(defaults, repo), self._our_sources
        if sources.run_file is not None:
            for key, value in sources.run_file.values.items():
                OmegaConf.update(config, key, value, force_add=True)
        elif sources.path is not None or sources.name != "config":
            add_missing_keys(config)
        return config


@dataclass(frozen=True)
class ConfigSources:
    """Where configs are looked for, in this order: `path`, the packaged ones, `user_dir`."""

    user_dir: Path | None = None  # --config-dir
    path: Path | None = None  # --config-path
    name: str = "config"
    run_file: RunFile | None = None

    def with_arguments(self, arguments: Sequence[str]) -> tuple["ConfigSources", list[str]]:
        """Return these sources with the YAML file that the arguments name, and the remaining overrides."""
        named = [Path(each).expanduser() for each in map(str, arguments) if _is_yaml_file(each)]
        overrides = [quoted_if_needed(each) for each in map(str, arguments) if not _is_yaml_file(each)]
        if len(named) + (self.path is not None or self.name != "config") > 1:
            raise NemoLiteError("Name one config file: by its path, or with --config-path and --config-name.")
        file = named[0] if named else self._file_of_flags()
        if file is None:
            return self, overrides
        if not file.is_file():
            raise NemoLiteError(f"There is no config {file}.")
        if (run_file := RunFile.read(file)) is None:
            if self.user_dir is not None and file.is_relative_to(self.user_dir.expanduser()) and not named:
                return self, overrides  # Hydra finds it there by its name.
            if file.suffix != ".yaml":
                raise NemoLiteError(f"Hydra reads only .yaml files: rename {file}.")
            name = self.name if self.path and not self.path.is_file() else file.name
            return replace(self, path=file.parents[name.count("/")], name=name), overrides
        taken = {override.partition("=")[0].lstrip("+~") for override in overrides}
        choices = [choice for group, choice in run_file.overrides().items() if group not in taken]
        # With --config-dir DIR --config-name NAME, the folder may be there only to say where the file is.
        holds_only_the_file = not named and self.user_dir and not any(self.user_dir.glob("*/*.yaml"))
        user_dir = None if holds_only_the_file else self.user_dir
        return ConfigSources(user_dir, run_file=run_file), [*map(quoted_if_needed, choices), *overrides]

    def _file_of_flags(self) -> Path | None:
        name = self.name if self.name.endswith((".yaml", ".yml")) else f"{self.name}.yaml"
        if self.path is not None:
            path = self.path.expanduser()
            return path if path.is_file() else path / name
        file = (self.user_dir or Path()).expanduser() / name
        return file if name != "config.yaml" and file.is_file() else None

    def loader(self) -> ConfigLoaderImpl:
        search_path = create_config_search_path(str(_absolute(self.path or CONF_DIR)))
        for folder in (self.path and CONF_DIR, self.user_dir):
            if folder is not None:
                search_path.prepend("command-line", f"file://{_absolute(folder)}", anchor="schema")
        return _Loader(search_path, self)

    def check(self, overrides: list[Override]) -> None:
        folders = [_absolute(folder) for folder in (self.path, CONF_DIR, self.user_dir) if folder]
        if self.user_dir is not None:
            _check_user_dir(folders[-1], folders[:-1])
        primary = self.path and folders[0] / f"{self.name.removesuffix('.yaml')}.yaml"
        is_saved = primary is not None and "defaults" not in OmegaConf.load(primary)
        for override in overrides:
            key, value = override.key_or_group, override.value()
            if is_saved and (CONF_DIR / key).is_dir() and not isinstance(value, dict):
                raise NemoLiteError(
                    f"{override.input_line} picks a config group, but a saved config has no groups. "
                    "Override its values (GROUP.KEY=...), or start from the packaged config."
                )
            if (CONF_DIR / key).is_dir() and not override.is_delete():
                for choice in value.list if isinstance(value, ChoiceSweep) else [value]:
                    _check_choice(override, choice)

    def warn_if_unused(self, overrides: list[str]) -> None:
        if self.user_dir is None:
            return
        folder = _absolute(self.user_dir)
        used = self.loader().compute_defaults_list(self.name, overrides, RunMode.RUN).defaults
        names = [str(each.config_path).removesuffix(".yaml") for each in used]
        if not any((folder / f"{name}.yaml").exists() for name in names):
            console.warn(
                f"This config uses no file of {self.user_dir}. Pick GROUP/NAME.yaml with GROUP=NAME, "
                "as in experiment=mine, and a file at the top with --config-name."
            )


def _is_yaml_file(argument: str) -> bool:
    return argument.lower().endswith((".yaml", ".yml")) and ("=" not in argument or Path(argument).is_file())


def _check_choice(override: Override, choice: object) -> None:
    group = override.key_or_group
    if isinstance(choice, list) and group in ONE_CHOICE_GROUPS:
        mix = " For several, use loss=mix '+loss.weights={sigmoid:1.0,hinge:0.5}'."
        advice = mix if group == "loss" else ""
        raise NemoLiteError(f"{override.input_line} would keep only the last {group}.{advice}")
    if isinstance(choice, int | float | None):
        choices = ", ".join(choices_of(group))
        raise NemoLiteError(f"{override.input_line} names no config. The choices are: {choices}.")


def _absolute(folder: Path) -> Path:
    return folder.expanduser().resolve()


def _check_user_dir(folder: Path, earlier: list[Path]) -> None:
    if not folder.is_dir():
        raise NemoLiteError(f"The config folder {folder} does not exist.")
    for other in set(earlier) - {folder}:
        for file in sorted(folder.rglob("*.yaml")):
            if (taken := other / file.relative_to(folder)).exists():
                raise NemoLiteError(
                    f"Hydra would take {taken} instead of {file}, which has the same name. Rename yours; "
                    "to rerun a saved config, use --config-path DIR --config-name config."
                )
    if misnamed := sorted(folder.rglob("*.yml")):
        raise NemoLiteError(f"Hydra reads only .yaml files: rename {misnamed[0]}.")
