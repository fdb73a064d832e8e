"""The model families that we have layers for, by their config's `model_type`. Nothing here needs Megatron."""

from nemo_lite.families import deepseek, gemma, glm, gpt_oss, granite, llama, mixtral, qwen, qwen3_5

FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "mixtral": mixtral.MIXTRAL,
    "qwen2": qwen.QWEN2,
    "qwen2_moe": qwen.QWEN2_MOE,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_5": qwen3_5.WITH_VISION,
    "qwen3_5_text": qwen3_5.TEXT,
    "qwen3_5_moe": qwen3_5.WITH_VISION,
    "qwen3_5_moe_text": qwen3_5.TEXT,
    "granite": granite.GRANITE,
    "granitemoe": granite.GRANITE_MOE,
    "glm4_moe": glm.GLM4_MOE,
    "glm4_moe_lite": deepseek.DEEPSEEK_V3,
    "deepseek_v3": deepseek.DEEPSEEK_V3,
    "kimi_k2": deepseek.DEEPSEEK_V3,
    "gemma3": gemma.GEMMA3_WITH_VISION,
    "gemma3_text": gemma.GEMMA3,
    "gemma4": gemma.GEMMA4_MULTIMODAL,
    "gemma4_text": gemma.GEMMA4,
    "gemma4_unified": gemma.GEMMA4_MULTIMODAL,
    "gemma4_unified_text": gemma.GEMMA4,
    "gpt_oss": gpt_oss.GPT_OSS,
}

# transformers does not know these types. Their configs and their weights are those of a type that it knows.
KNOWN_AS = {"kimi_k2": "deepseek_v3"}
