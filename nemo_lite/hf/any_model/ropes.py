"""Dynamic RoPE and LongRoPE, whose frequencies follow the longest row of the batch."""

import math
from typing import Any


class DynamicRopes:
    """transformers' module remembers the longest row that it has met, which would reach the next row."""

    def __init__(self, model: Any) -> None:
        self._as_built = [
            (module, dict(vars(module)), dict(module._buffers))
            for module in model.modules()
            if "dynamic" in str(getattr(module, "rope_type", ""))
        ]

    def forget(self) -> None:
        for module, attributes, buffers in self._as_built:
            vars(module).clear()
            vars(module).update(attributes)
            module._buffers.update(buffers)


def fixed_rope_length(config: Any) -> float:
    """Up to this length, RoPE does not depend on the longest row of the batch."""
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [math.inf]
    for each in [rope, *(nested for nested in rope.values() if isinstance(nested, dict))]:
        if each.get("rope_type") == "longrope":
            limits.append(each["original_max_position_embeddings"])
        elif "dynamic" in str(each.get("rope_type")):
            limits.append(config.max_position_embeddings)
    return min(limits)
