"""The model families that we have layers for, by their config's `model_type`. Nothing here needs Megatron."""

from nemo_lite.families import llama, qwen

FAMILIES = {"llama": llama.LLAMA, "mistral": llama.MISTRAL, "qwen2": qwen.QWEN2, "qwen3": qwen.QWEN3}
