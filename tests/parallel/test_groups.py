"""GTP follows the collection that it is given, whatever Megatron's globals hold."""

import contextlib
import io
from datetime import timedelta

import lightning
import pytest
import torch.distributed as dist

from nemo_lite import NemoLiteError
from nemo_lite.launch.ranks import run_on_ranks
from tests.parity import assert_matches, prepare

NEIGHBOURS, STRIDED = [[0, 1], [2, 3]], [[0, 2], [1, 3]]
GTP = "trainer.devices=4 parallel.gtp=2 data.micro_batch_tokens=64"


def build(degrees, fields):
    from megatron.core.process_groups_config import ProcessGroupCollection

    return ProcessGroupCollection(
        **{field: groups and dist.new_subgroups_by_enumeration(groups)[0] for field, groups in fields.items()}
    )


def builder(fields):
    text = ",".join(f"{field}:{groups or 'null'}" for field, groups in fields.items()).replace(" ", "")
    return f"parallel.group_builder={{_target_:{__name__}.build,_partial_:true,fields:{{{text}}}}}"


CASES = {
    "neighbours": "+parallel.groups.gtp=[[0,1],[2,3]]",
    "strided": "+parallel.groups.gtp=[[0,2],[1,3]]",
    "by order": "parallel.order=[dp,gtp]",
    "own": builder({"gtp_remat": STRIDED}),
    "unset": builder({"dp": STRIDED}),
    "off": builder({"gtp_remat": None}) + " parallel.gtp=1",
    "gtp4": "parallel.gtp=4",
    "missing": builder({"gtp_remat": None}),
    "wrong size": builder({"gtp_remat": [[0, 1, 2, 3]]}),
    "across": builder({"gtp_remat": STRIDED, "dp": STRIDED}),
    "wrong mp": builder({"gtp_remat": STRIDED, "mp": NEIGHBOURS}),
}


class Look(lightning.Callback):
    def on_train_start(self, trainer, module):
        weights = [p for p in module.parameters() if getattr(p, "is_gtp_weight_remat", False)]
        self.groups = {tuple(dist.get_process_group_ranks(weight.group)) for weight in weights}
        self.weights = sum(parameter.nbytes for parameter in module.parameters())
        self.optimizer = sum(3 * shard.grad.nbytes for shard in module.engine.optimizer.shards())


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    model = {"vocab_size": 512}
    checks = {
        name: prepare(tmp_path_factory.mktemp("case"), "dpo", f"{GTP} {case}", model)
        for name, case in CASES.items()
    }

    def run_all():
        from megatron.core import parallel_state

        parallel_state.initialize_model_parallel(gtp_remat_size=2, create_gloo_process_groups=False)
        assert dist.get_process_group_ranks(parallel_state.get_gtp_weight_remat_group()) in NEIGHBOURS
        results = {}
        for name, check in checks.items():
            look = Look()
            try:
                with contextlib.redirect_stderr(io.StringIO()) as printed:
                    report = check(look)
                results[name] = report, look.groups, printed.getvalue(), look.weights, look.optimizer
            except NemoLiteError as error:
                results[name] = str(error)
        return results

    return run_on_ranks(run_all, checks["own"].hardware, timedelta(minutes=2))


@pytest.mark.parametrize(
    ("case", "first_ranks_groups"),
    [
        ("neighbours", {(0, 1)}),
        ("strided", {(0, 2)}),
        ("by order", {(0, 2)}),
        ("own", {(0, 2)}),
        ("unset", {(0, 1)}),
        ("off", set()),
    ],
)
def test_every_grouping_equals_one_device(outcomes, case, first_ranks_groups):
    report, groups, printed, *_ = outcomes[case]
    assert_matches(report, 1e-5)
    assert groups == first_ranks_groups
    assert ("global group is used" in printed) == (case == "unset")


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("missing", "has no gtp_remat group"),
        ("wrong size", "must hold 2 rank"),
        ("across", "do not form a grid"),
        ("wrong mp", "mp groups are"),
    ],
)
def test_a_collection_that_cannot_work_fails_before_training(outcomes, case, message):
    assert message in outcomes[case]


def test_a_ranks_weights_fall_by_the_degree_and_its_optimizer_state_by_all_data_ranks(outcomes):
    whole = outcomes["off"][3]
    for case, degree in (("off", 1), ("strided", 2), ("gtp4", 4)):
        *_, weights, optimizer = outcomes[case]
        print(f"GTP={degree}: weights {weights}, optimizer {optimizer}")
        assert weights == pytest.approx(whole / degree, rel=0.02)
        assert optimizer == pytest.approx(3 * whole / 4, rel=0.02)
