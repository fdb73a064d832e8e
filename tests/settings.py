import copy
import functools
import re

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser

from nemo_lite.config.compose import load_config, quoted_if_needed
from nemo_lite.config.messages import plain_config_errors
from nemo_lite.config.parse import parse

_SETS_A_VALUE = re.compile(r"\+*(\w+\.[\w.]+|output_dir|cache_dir|resume|seed)=")
_composed = functools.cache(load_config)


def config_for(*overrides):
    """As `load_config`, but each choice of groups is composed only once. Hydra takes 0.1 s for that."""
    if any(each.endswith((".yaml", ".yml")) for each in overrides):  # A test may rewrite its file.
        return load_config(overrides)
    config = copy.deepcopy(_composed(tuple(each for each in overrides if not _SETS_A_VALUE.match(each))))
    with plain_config_errors():
        values = [quoted_if_needed(each) for each in overrides if _SETS_A_VALUE.match(each)]
        ConfigLoaderImpl._apply_overrides_to_config(OverridesParser.create().parse_overrides(values), config)
    return config


def settings_for(*overrides):
    return parse(config_for(*overrides))
