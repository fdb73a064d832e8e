"""transformers' own module for a model, before it has any weights."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from nemo_lite.hf.config_file import with_known_type, with_special_floats
from nemo_lite.hf.source import ModelSource
from nemo_lite.support.errors import NemoLiteError

# Training scripts leave other values in config.json. They change the form of a model's outputs.
_PLAIN_OUTPUTS = {
    **dict.fromkeys(("output_router_logits", "output_attentions", "output_hidden_states"), False),
    "return_dict": True,
}


def read_config(source: ModelSource) -> Any:
    """The code in the model's folder runs only if it is trusted and transformers has none of its own."""
    import transformers

    values = with_known_type(source.config)
    model_type = values.get("model_type")
    is_known = model_type in transformers.CONFIG_MAPPING
    if not is_known and "AutoModelForCausalLM" not in source.config.get("auto_map", {}):
        raise NemoLiteError(
            f"model.path: {source.name} has model_type {model_type!r}, which transformers "
            f"{transformers.__version__} does not know."
        )
    if not is_known and not source.trust_remote_code:
        raise NemoLiteError(
            f"model.path: {source.name} brings its own code, as transformers does not know {model_type!r}. "
            "If you trust that code, set model.trust_remote_code=true."
        )
    try:
        if not is_known:
            may_be_edited = source.config.keys() & {"vocab_size", "tie_word_embeddings"}
            edits = {key: source.config[key] for key in may_be_edited}  # New tokens or an adapter edit them.
            config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=True, **edits)
        else:
            config = transformers.CONFIG_MAPPING[model_type].from_dict(with_special_floats(values))
    except Exception as error:  # Its validators raise several unrelated types.
        raise NemoLiteError(f"model.path: transformers rejects {source.name}'s config: {error}") from None
    for part in config, config.get_text_config(decoder=True):
        part.update({key: value for key, value in _PLAIN_OUTPUTS.items() if hasattr(part, key)})
    return config


def auto_class(config: Any) -> Any:
    """The class that holds all of a model, its vision encoder too, and gives the logits of its text."""
    import transformers

    is_multimodal = config.get_text_config(decoder=True) is not config
    if is_multimodal and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def build_skeleton(
    source: ModelSource, dtype: torch.dtype = torch.float32, kind: Any = None, **options: Any
) -> Any:
    """Its matrices are on the meta device. Vectors and buffers are as transformers initializes them."""
    import transformers

    config = read_config(source)
    if config.is_encoder_decoder:
        raise NemoLiteError(f"model.path: {source.name} is an encoder-decoder. Only decoders are trained.")
    kind, is_remote = kind or auto_class(config), config.model_type not in transformers.CONFIG_MAPPING
    is_remote |= config.__module__.startswith("transformers_modules")

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter is None or parameter.is_meta or parameter.dim() < 2:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    options = {"attn_implementation": None} | options  # config.json may name a kernel that is not installed.
    hook: Any = to_meta  # torch's annotation forgets that the hook may return a replacement.
    try:
        with nn.modules.module.register_module_parameter_registration_hook(hook), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)  # Every rank must get the same buffers.
            return kind.from_config(config, dtype=dtype, trust_remote_code=is_remote, **options).eval()
    except Exception as error:  # A model's constructor may raise anything.
        raise NemoLiteError(
            f"model.path: transformers cannot build {source.name} as a causal language model: "
            f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        ) from None


def exact_kernels(source: ModelSource, in_bf16_on_a_gpu: bool) -> dict[str, str]:
    """Options for transformers' constructor that avoid its default kernels where those are wrong."""
    options = {}
    if getattr(read_config(source).get_text_config(decoder=True), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # SDPA drops the cap.
    if not in_bf16_on_a_gpu:  # transformers' grouped matmul is made only for bf16 on a GPU.
        options["experts_implementation"] = "eager"
    return options


def text_model(model: Any) -> Any:
    """The part that runs on text, without the language head and any vision or audio encoder."""
    is_multimodal = model.config.get_text_config(decoder=True) is not model.config
    return model.get_decoder() if is_multimodal else model


def text_modules(model: Any) -> set[nn.Module]:
    """A few families keep their vision and audio encoders within the text model."""
    text = text_model(model)
    configs = [getattr(text.config, name, None) for name in ("vision_config", "audio_config")]
    kinds = tuple(type(config) for config in configs if config is not None)
    encoders = [module for module in text.modules() if isinstance(getattr(module, "config", None), kinds)]
    return set(text.modules()).difference(*(encoder.modules() for encoder in encoders))


def text_tensors(model: Any) -> dict[str, Tensor]:
    """By their paths, the tensors of the text model and its head. A tied one appears under its first path."""
    parts = {*text_modules(model), language_head(model)}
    left = {id(each) for part in parts for each in (*part.parameters(False), *part.buffers(False))}
    found = {}
    for path, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) in left:
            left.remove(id(tensor))
            found[path] = tensor
    return found


def language_head(model: Any) -> Any:
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Linear):
        raise NemoLiteError(
            f"model.path: {type(model).__name__} does not make its logits with one linear layer."
        )
    return head


def blocks(model: Any) -> Iterator[tuple[str, nn.Module]]:
    """The text model's layers, with their paths: the members of its outermost lists of modules."""
    inside = text_modules(model)

    def search(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        for name, child in module.named_children():
            if not isinstance(module, nn.ModuleList):
                yield from search(f"{path}{name}.", child)
            elif child in inside and not isinstance(child, nn.Embedding):
                yield path + name, child

    return search("", model)
