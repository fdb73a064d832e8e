"""Which tensors a run trains, by the names that transformers and PEFT give them."""

from nemo_lite.config.schema import PeftSettings
from nemo_lite.families.architecture import EMBEDDING, LM_HEAD, SCORE, Architecture
from nemo_lite.support.errors import NemoLiteError

Shapes = dict[str, tuple[int, ...]]
_SAVABLE = {"embed_tokens": EMBEDDING, "lm_head": LM_HEAD, "score": SCORE}


def trained_shapes(model: Architecture, head_size: int | None, peft: PeftSettings) -> Shapes:
    shapes = model.shapes(head_size)
    if not peft.is_lora:
        return shapes
    unused = "score" if head_size is None else "lm_head"
    if unused in peft.modules_to_save:
        raise NemoLiteError(f"peft.modules_to_save names {unused}, which this task's model does not have.")
    trained = {name: shape for name, shape in shapes.items() if name in {*saved_tensors(model, peft), SCORE}}
    for layer in range(model.layers):
        for projection in adapted_projections(model, peft):
            outputs, inputs = model.projections()[projection]
            trained[f"model.layers.{layer}.{projection}.lora_A.weight"] = (peft.rank, inputs)
            trained[f"model.layers.{layer}.{projection}.lora_B.weight"] = (outputs, peft.rank)
    return trained


def adapted_projections(model: Architecture, peft: PeftSettings) -> list[str]:
    known = {name.split(".")[1]: name for name in model.projections()}
    targets = list(known) if peft.targets == ["all-linear"] else peft.targets
    if not targets or set(targets) - set(known):
        raise NemoLiteError(f"peft.targets is {targets}; choose one or more of {', '.join(known)}.")
    return [name for short, name in known.items() if short in targets]


def saved_tensors(model: Architecture, peft: PeftSettings) -> set[str]:
    """Those that are trained whole beside the adapters. A tied weight is one tensor, under either name."""
    if set(peft.modules_to_save) - set(_SAVABLE):
        raise NemoLiteError(
            f"peft.modules_to_save is {peft.modules_to_save}; it takes {', '.join(_SAVABLE)}."
        )
    names = {_SAVABLE[module] for module in peft.modules_to_save}
    return {EMBEDDING if name == LM_HEAD and model.tied else name for name in names}
