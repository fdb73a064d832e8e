"""What is wrong with a config, as one plain message that names the key."""

import difflib
import re
from collections.abc import Iterator
from contextlib import contextmanager

from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError
from yaml import YAMLError

from nemo_lite.config.conf_folder import choices_of, packaged
from nemo_lite.config.other_trainers import advice_for, advice_for_key
from nemo_lite.config.schema import config_keys
from nemo_lite.support.errors import NemoLiteError

_OPEN_MAPS = (
    "rewards.",
    "data.columns.",
    "data.chat_template_kwargs.",
    "parallel.groups.",
    "callbacks.",
    "logger.",
)
_REFUSED_TRAINER_ARGUMENTS = {
    "gradient_clip_val": "set optim.clip_grad",
    "gradient_clip_algorithm": "optim.clip_grad clips by norm",
    "accumulate_grad_batches": "a step always covers data.global_batch_size rows",
    "precision": "choose precision=fp32, bf16 or fp8",
    "strategy": "the parallel.* keys set the layout",
    "limit_train_batches": "set trainer.max_steps",
    "fast_dev_run": "set trainer.max_steps=1",
    "default_root_dir": "set output_dir",
    "enable_checkpointing": "checkpoint.keep_last=0 turns checkpoints off",
    "logger": "use the top-level key logger",
    "callbacks": "use the top-level key callbacks",
}


@contextmanager
def plain_config_errors() -> Iterator[None]:
    """Reword Hydra's and OmegaConf's errors, whose advice to add a `+` is mostly wrong here."""
    try:
        yield
    except MissingConfigException as error:
        choices = [name for name in error.options or [] if name != "default"]
        advice = f" The choices are: {', '.join(choices)}." if choices else ""
        group, _, name = str(error.missing_cfg_file).partition("/")
        if key := {"model": "model.path", "data": "data.train"}.get(group):
            advice = f" Did you mean {key}={name}?"
        elif known_elsewhere := advice_for(f"{group}={name}"):
            advice = f" {known_elsewhere}"
        raise NemoLiteError(f"There is no config '{error.missing_cfg_file}'.{advice}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.end].splitlines()[-1].strip()
        raise NemoLiteError(f"A config file is not UTF-8 text, at {line!r}. Save it as UTF-8.") from None
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        if unknown := re.match(r"Could not override '([^']+)'\.\nTo append", str(error)):
            raise NemoLiteError(unknown_key_message(unknown[1])) from None
        lines = (str(error) or str(error.__cause__)).splitlines()
        raise NemoLiteError(
            " ".join(each.strip() for each in lines if each and "_type=" not in each)
        ) from None


def unknown_key_message(key: str) -> str:
    group, _, option = key.partition(".")
    if key.startswith(_OPEN_MAPS):
        return f"{key} is an entry of an open map: add it with +{key}=..."
    if group == "trainer" and option in _REFUSED_TRAINER_ARGUMENTS:
        return f"{key} is not supported: {_REFUSED_TRAINER_ARGUMENTS[option]}."
    owners = [choice for choice in choices_of(group) if option in packaged(f"{group}/{choice}")]
    if owners and group in ("task", "loss", "precision", "peft"):
        return f"{key} is not an option of the chosen {group}. It belongs to {group}={', '.join(owners)}."
    if key in config_keys():
        return f"{key} is not in the config yet: add it with +{key}=..."
    if key in ("config", "config_file"):
        return f"Unknown key {key}. Name a YAML file by its path alone, as in `nemo-lite train my.yaml`."
    if advice := advice_for_key(key):
        return f"Unknown key {key}. {advice}"
    loss_keys = (f"loss.{name}" for loss in choices_of("loss") for name in packaged(f"loss/{loss}"))
    known = [*config_keys(), *loss_keys]
    same_name = [each for each in known if each.endswith("." + key.rpartition(".")[2])]
    close = same_name or difflib.get_close_matches(key, known, n=1, cutoff=0.75)
    hint = f"Did you mean {close[0]}?" if close else "docs/config.md lists the keys."
    return f"Unknown key {key}. {hint}"


def validation_message(error: ValidationError, prefix: str = "") -> str:
    """Describe the first key or value that pydantic refused."""
    first = error.errors()[0]
    # A key has at most two parts. What follows them is a place in its value, or the member of a union.
    location = first["loc"][:2]
    key = prefix + ".".join(map(str, location))
    if first["type"] == "extra_forbidden":
        return unknown_key_message(key)
    if first["type"] == "missing":
        return f"The config lacks {key}."
    reasons = [
        problem["msg"].removeprefix("Value error, ").removeprefix("Input should be ")
        for problem in error.errors()
        if problem["loc"][:2] == location
    ]
    return f"{key} cannot be {first['input']!r}: it should be {', or '.join(dict.fromkeys(reasons))}."
