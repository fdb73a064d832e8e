"""In every layout, the loss and every rank's gradients are those of transformers on one device."""

import itertools

import lightning
import pytest

from nemo_lite.parallel import layout
from tests.models import FAMILIES, WITH_TOWERS
from tests.parity import assert_matches, prepare, run_checks
from tests.rows import TASKS, make_rows

TOLERANCE = 1e-5
OPTIONS = {
    "tp": "parallel.tp=2 parallel.sequence_parallel=false",
    "sp": "parallel.tp=2",
    "cp": "parallel.cp=2",
    "pp": "parallel.pp=2",
    "gtp": "parallel.gtp=2",
    "dp": "",
    "padded": "data.padding_free=false",
    "lora": "peft=lora peft.rank=4",
    "full": "model.recompute=full",
    "first": "model.recompute=1",
    "first_four": "model.recompute=4",
    "selective": "model.recompute=selective",
    "no_overlap": "parallel.overlap_grad_reduce=false",
    "offload": "optim.offload=true optim.moments=bf16",
    "rows": "data.micro_batch_tokens=null data.micro_batch_size=2",
    "unshared": "data.share_prompt=false",
    "custom": "parallel.all_reduce=custom",
    "pp4": "parallel.pp=4",
    "cp4": "parallel.cp=4",
    "tp4": "parallel.tp=4",
    "gtp4": "parallel.gtp=4",
    "one_row": "data.global_batch_size=1",  # some ranks then hold only a filler, or no target
    "ld": "loss.ld_alpha=0.3 task.rpo_alpha=0.5",
    "orpo": "loss=orpo",
    "mix": "loss=mix +loss.weights={orpo:1.0,sigmoid:1.0}",
    "embeddings": "peft.modules_to_save=[embed_tokens,lm_head]",
    "some": "peft.targets=[q_proj,v_proj,up_proj]",
    "ep": "parallel.ep=2",
    "ep4": "parallel.ep=4",
    "etp": "parallel.expert_tp=2",
    "balance": "model.router_aux_loss_coef=0.5",
    "router": "peft.targets=[router,up_proj,down_proj]",
    "stacks": "peft.targets=[router,gate_up_proj,down_proj]",
    "whole_router": "peft.modules_to_save=[router]",
    "nf4": "peft=lora peft.rank=4 model.quantize=nf4",
    "frozen": "model.freeze=[model.layers.0.mlp.*,model.layers.1.self_attn.o_proj.*,model.embed_tokens.*]",
    "dft": "loss=dft",
    "weighted": "+data.columns.weight=importance",
    "vpp": "parallel.pp=2 parallel.vpp=2",
    "vpp3": "parallel.vpp=3",
    "pp_first": "parallel.order=pp-gtp-dp-cp-tp",
}
MODELS = {
    "tied": {"tie_word_embeddings": True},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "head_dim": 24},
    "pp4": {"num_hidden_layers": 4},
    "tp4": {"num_key_value_heads": 4},
    "odd": {"hidden_size": 40, "intermediate_size": 52},  # GTP pads every weight
    "pad": {"pad_token_id": ord("a")},  # in most rows, as a chat model's end of turn is
    "pad_from_end": {"pad_token_id": ord("a") - 261},
    "blocks": {
        "hidden_size": 128,
        "intermediate_size": 128,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
        "head_dim": 32,
        "linear_value_head_dim": 16,
    },
    "three": {"num_hidden_layers": 3},
    "five": {"num_hidden_layers": 5},
    "nine": {"num_hidden_layers": 9},
    "latent_blocks": {"kv_lora_rank": 64, "q_lora_rank": 64, "v_head_dim": 32, "head_dim": 8},
    "window": {"model_type": "mistral", "sliding_window": 5},
    "some_windows": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 7,
        "max_window_layers": 1,
    },
    "other_glu": {"swiglu_limit": 3.0, "swiglu_alpha": 1.2},
    "top1": {"num_experts_per_tok": 1, "norm_topk_prob": False},  # Among four ranks, its rows are sent apart.
    "two_kv_heads": {"num_key_value_heads": 2},
    "one_kv_head": {"num_key_value_heads": 1},
    **FAMILIES,
    **WITH_TOWERS,
}
MIXTURES = ("qwen3_moe", "qwen2_moe", "mixtral", "granitemoe", "glm4_moe")
AXES = ("tp", "sp", "cp", "pp", "gtp", "dp")
PAIRS = [pair for pair in itertools.combinations(AXES, 2) if pair != ("tp", "sp")]
FORMS = ("packed", "padded")
TRAITS = ("tied", "qwen2", "qwen3", "odd")

CASES = {
    1: [f"{task} {form}" for task in TASKS for form in (*FORMS, "lora", "rows")]
    + ["dpo ld", "dpo unshared", "dpo orpo", "dpo mix padded", "sft pad", "reward pad_from_end"],
    # Every task meets every axis, and each of them meets both forms.
    2: [
        f"{task} {axis} {FORMS[(row + column) % 2]}"
        for row, task in enumerate(TASKS)
        for column, axis in enumerate(AXES)
    ]
    + [f"{task} {axis} lora" for task, axis in zip(TASKS, ("tp", "sp", "cp", "pp", "dp"), strict=True)]
    + ["sft tp custom", "dpo sp custom", "sft gtp one_row", "reward cp one_row", "sft sp lora some"]
    + ["sft pp lora tied embeddings", "dpo tp lora embeddings", "sft gtp tied no_overlap", "dpo pp full lora"]
    + ["sft tp pad tied", "sft gtp pad", "dpo pp pad tied lora embeddings"],
    # Every pair of axes. The tasks, the forms and the models' traits take turns.
    4: [
        f"{TASKS[number % 5]} {first} {second} {FORMS[number // 2 % 2]} {TRAITS[(number + number // 4) % 4]}"
        for number, (first, second) in enumerate(PAIRS)
    ]
    + [
        "sft pp4 tied",
        "dpo cp4 ld",
        "dpo sp cp orpo",
        "seq_cls tp4",
        "sft tp4 tied",
        "sft gtp4 odd",
        "dpo sp cp pad",
        "seq_cls sp cp one_row",
    ]
    + ["dpo gtp pp full pp_first", "sft sp dp no_overlap selective tied", "kto pp dp no_overlap tied"]
    + ["reward sp cp lora", "sft sp pp lora full", "seq_cls cp dp no_overlap lora"],
}
CASES[1] += [f"sft {family} {form}" for family in FAMILIES for form in ("packed", "lora")]
CASES[1] += ["dpo qwen3_moe balance", "kto mixtral balance rows", "reward granitemoe balance padded"]
CASES[1] += [
    "sft glm4_moe lora router",
    "sft granitemoe lora whole_router",
    "dpo window",
    "sft some_windows padded",
]
CASES[2] += [
    f"{task} {MIXTURES[(number + 2 * shift) % 5]} {split} {FORMS[(number + shift) % 2]}"
    for number, task in enumerate(TASKS)
    for shift, split in enumerate(("ep", "etp"))
]
CASES[2] += ["sft pp three", "sft qwen2_moe pp balance", "dpo qwen3_moe sp balance", "sft glm4_moe gtp"]
CASES[2] += [
    "sft mixtral ep one_row",
    "dpo granitemoe etp lora",
    "sft qwen2_moe etp sp lora router",
    "dpo cp window",
]
CASES[4] += [
    f"{TASKS[(number + shift) % 5]} {MIXTURES[(2 * number + shift) % 5]} {axis} {split} "
    f"{FORMS[(number + shift) % 2]}"
    for number, axis in enumerate(("sp", "cp", "pp", "gtp", "dp"))
    for shift, split in enumerate(("ep", "etp"))
]
CASES[4] += ["dpo qwen2_moe sp cp ep etp balance full", "sft granitemoe ep4 gtp sp balance no_overlap"]
CASES[4] += [
    "kto glm4_moe pp ep lora selective",
    "reward qwen3_moe ep4 one_row balance",
    "sft qwen3_moe pp sp ep balance",
]
CASES[1] += ["sft nf4 qwen2", "reward granitemoe blocks nf4 full"]
CASES[2] += ["dpo sp blocks nf4", "kto tp blocks nf4", "sft qwen2_moe blocks etp nf4", "seq_cls pp nf4"]
CASES[2] += [
    "dpo gtp lora three odd",
    "sft gtp lora tied embeddings no_overlap",
    "sft gtp frozen qwen2 three",
]
CASES[2] += ["dpo gtp frozen tied no_overlap", "kto gtp nf4 qwen2", "sft gtp lora qwen2_moe ep full"]
CASES[4] += ["reward gtp sp lora", "dpo gtp pp blocks nf4"]
CASES[2] += ["sft tp weighted dft", "sft gtp weighted padded", "sft qwen3_moe ep weighted dft lora"]
CASES[4] += ["sft sp cp weighted dft gemma4_text", "sft pp dp weighted dft"]
# Each of these families meets every task, and every way to split it.
HYBRIDS = ("qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "gemma4_moe", "gpt_oss")
for number, family in enumerate(HYBRIDS):
    last = "ep" if "moe" in family or "oss" in family else "tp"
    for shift, axis in enumerate(("sp", "cp", "pp", "gtp", last)):
        form = "packed" if axis == "gtp" else ("packed", "lora", "padded")[(number + shift) % 3]
        CASES[2].append(f"{TASKS[(number + shift) % 5]} {family} {axis} {form}")
CASES[1] += [
    "dpo qwen3_5_text",
    "dpo gpt_oss other_glu balance selective",
    "dpo gemma4_moe lora whole_router",
]
CASES[1] += ["sft gemma3_text nf4", "sft gemma4_moe blocks nf4 full"]
CASES[2] += [
    "dpo sp one_kv_head qwen2",
    "sft gpt_oss etp",
    "dpo gpt_oss etp lora stacks",
    "kto gemma4_moe etp",
]
CASES[2] += ["dpo qwen3_5_moe_text blocks sp nf4", "sft gpt_oss blocks sp etp nf4"]
CASES[4] += ["dpo qwen3_5_moe sp cp ep4 balance selective", "sft qwen3_5_text tp4 two_kv_heads lora"]
CASES[4] += ["dpo gemma4_moe sp pp ep full", "kto gpt_oss sp cp ep etp", "sft gemma3_text sp gtp"]
# Latent attention.
CASES[1] += ["dpo deepseek_v3 selective", "dpo deepseek_v3 blocks latent_blocks nf4"]
CASES[2] += ["dpo deepseek_v3 sp lora", "kto glm4_moe_lite sp ep padded", "reward deepseek_v3 cp"]
CASES[2] += ["sft deepseek_v3 gtp no_overlap", "seq_cls glm4_moe_lite pp lora"]
CASES[4] += ["sft deepseek_v3 tp4 ep4 full", "dpo deepseek_v3 blocks latent_blocks sp gtp nf4"]
# Interleaved pipelines. The chunks do not divide the layers, and one row leaves all but fillers.
CASES[2] += ["sft vpp five tied", "dpo vpp vpp3 nine lora first_four", "reward vpp five one_row"]
CASES[2] += ["kto vpp qwen2_moe five balance padded full", "sft qwen3_moe gtp balance first"]
CASES[4] += ["sft vpp five gtp no_overlap tied", "dpo vpp five deepseek_v3 sp ep", "sft vpp pp4 nine rows"]
CASES[4] += ["sft qwen3_moe top1 ep4 full offload", "dpo qwen2_moe top1 ep4 sp lora one_row"]


def check_for(case, ranks, folder):
    task, *words = case.split()
    overrides = [f"trainer.devices={ranks} data.micro_batch_tokens=96 cache_dir={folder}/cache"]
    overrides += [OPTIONS.get(word, "") for word in words]
    model = {key: value for word in words for key, value in MODELS.get(word, {}).items()}
    assert all(word in OPTIONS | MODELS or word == "packed" for word in words)
    rows = make_rows(task, count=5)
    if "weighted" in words:
        rows = [row | {"importance": 0.3 + number**2} for number, row in enumerate(rows)]
    return prepare(folder, task, " ".join(overrides), model, rows)


@pytest.fixture(scope="module")
def reports(request, tmp_path_factory):
    """Selected cases with the same number of ranks run in batches, as starting the ranks is slow."""
    items = [item for item in request.session.items if item.module is request.module]
    selected = [item.callspec.params for item in items if "reports" in item.fixturenames]
    done = {}

    def report(ranks, case):
        if (ranks, case) not in done:
            cases = [each["case"] for each in selected if each["ranks"] == ranks]
            cases = cases[cases.index(case) :][:50]
            done.update({(ranks, each): "Another case of its batch ended the ranks." for each in cases})
            checks = {each: check_for(each, ranks, tmp_path_factory.mktemp("case")) for each in cases}
            done.update({(ranks, each): result for each, result in run_checks(checks).items()})
        return done[ranks, case]

    return report


@pytest.mark.parametrize(("ranks", "case"), [(ranks, case) for ranks in CASES for case in CASES[ranks]])
def test_loss_and_gradients_equal_one_device(reports, ranks, case):
    assert_matches(reports(ranks, case), TOLERANCE)


class ScaleHeadGradient(lightning.Callback):
    """The fault that a loss curve cannot show: on the last rank only, one gradient is TP times too large."""

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if trainer.global_rank == 1:
            module.model.output_layer.weight.main_grad.mul_(2)


def test_the_check_fails_when_a_gradient_is_scaled_by_tp(tmp_path):
    (report,) = run_checks({"": check_for("seq_cls sp", 2, tmp_path)}, ScaleHeadGradient()).values()
    assert not report.passed
    assert report.errors.loss < TOLERANCE
    assert [name for name, error in report.worst if error > TOLERANCE] == ["score.weight"]


class SendRowsApart(lightning.Callback):
    """As among more ranks than a test can start."""

    def setup(self, trainer, module, stage):
        layout.MOST_GATHERING = 1


def test_rows_that_are_sent_to_the_slices_of_their_experts(tmp_path):
    cases = "sft gpt_oss ep etp lora stacks full", "dpo gemma4_moe ep etp"
    checks = {case: check_for(case, 4, tmp_path / case.split()[0]) for case in cases}
    for report in run_checks(checks, SendRowsApart()).values():
        assert_matches(report, TOLERANCE)
