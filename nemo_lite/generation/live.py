"""The generator for an engine's weights as they are now."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from nemo_lite.engine.engine import Engine
from nemo_lite.generation.on_transformers import TransformersGenerator
from nemo_lite.generation.own_layers import OwnGenerator
from nemo_lite.generation.requests import Generator


@contextmanager
def live_generator(engine: Engine) -> Iterator[Generator]:
    if engine.runtime.backend != "transformers":
        yield OwnGenerator(engine)
        return
    network: Any = engine.network
    with engine.megatron_running(), torch.no_grad():
        model, ropes, routers = network.for_generation()
        yield TransformersGenerator(model, ropes, engine.groups.control, routers)
