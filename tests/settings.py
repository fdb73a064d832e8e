from nemo_lite.config.compose import load_config
from nemo_lite.config.parse import parse


def settings_for(*overrides):
    return parse(load_config(list(overrides)))
