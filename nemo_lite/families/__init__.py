"""The model families that we have layers for, by their config's `model_type`. Nothing here needs Megatron."""

from nemo_lite.families import glm, granite, llama, mixtral, qwen

FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "mixtral": mixtral.MIXTRAL,
    "qwen2": qwen.QWEN2,
    "qwen2_moe": qwen.QWEN2_MOE,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": qwen.QWEN3_MOE,
    "granite": granite.GRANITE,
    "granitemoe": granite.GRANITE_MOE,
    "glm4_moe": glm.GLM4_MOE,
}
