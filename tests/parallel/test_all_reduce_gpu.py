"""The Triton kernels. The ranks share one GPU, which shows that they are right but not how fast."""

import multiprocessing
from functools import partial

import pytest
import torch
import torch.distributed as dist

from nemo_lite.bench.all_reduce import compare
from tests.parallel import test_all_reduce as shared

pytestmark = pytest.mark.gpu
run_ranks = partial(shared.run_ranks, device="cuda")

# A process that has used CUDA cannot fork ranks. This one only imports, which saves each rank the time.
multiprocessing.set_forkserver_preload(["torch", "triton", "pytest"])


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
def test_every_rank_has_the_same_sum(ranks):
    run_ranks(shared.check_sums, ranks, 200)


def check_extremes_then_the_fault(device):
    shared.check_extreme_lengths(device)
    shared.check_the_classic_fault_is_caught(device)


def test_extreme_lengths_and_the_classic_fault():
    run_ranks(check_extremes_then_the_fault, 3)


def test_the_routed_group_acts_as_the_real_one():
    run_ranks(shared.check_it_acts_as_the_real_group, 3)


def test_groups_side_by_side():
    run_ranks(shared.check_groups_side_by_side, 4)


def check_counter_wrap(device):
    from nemo_lite.parallel.all_reduce import cuda

    # Through the sign bit and through zero; from odd and even starts, so that a wrap falls inside a call.
    for first in (2**31 - 20, 2**31 - 21, -20, -21):
        cuda.FIRST_BARRIER = first
        routed = shared.route(device)
        shared.check_calls(routed, device, shared.mixed_messages(30))
        assert 0 < (routed.plugin._transport._barrier - first - 21) % 2**32 < 100


def test_the_barrier_counter_wraps():
    run_ranks(check_counter_wrap, 2)


def check_streams_graphs_and_peer_access(device):
    from nemo_lite.parallel.all_reduce import cuda

    routed = shared.route(device)
    terms = [shared.inputs(routed, 5001, torch.float32, seed) for seed in range(12)]
    results = [of_ranks[routed.rank()].to(device) for of_ranks in terms]
    torch.cuda.synchronize()
    for call, result in enumerate(results):
        with torch.cuda.stream(torch.cuda.Stream()):
            if call % 2 == routed.rank():
                torch.cuda._sleep(10_000_000)  # the next call would overtake this one
            dist.all_reduce(result, group=routed)
    routed.plugin.check()
    assert all(map(shared.is_the_sum, results, terms))

    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert not routed.plugin.all_reduce(results[0].add_(1))
    assert routed.plugin.last_route == "CUDA graph capture"

    way, *seconds = compare(routed, torch.ones(16, device=device), rounds=1)
    assert way == "one-shot" and min(seconds) > 0

    if routed.rank() == 1:  # its peer has a GPU that it cannot see
        gather = cuda.gather_objects
        cuda.gather_objects = lambda value, group: [*gather(value, group), "another GPU"]
    shared.check_falls_back(device, "no peer access")


def test_streams_graphs_and_peer_access():
    run_ranks(check_streams_graphs_and_peer_access, 2)


def check_silent_then_dead(device):
    shared.route(device)  # compiles the kernels, which may take longer than the timeouts below
    shared.check_a_silent_peer_times_out(device)
    shared.check_a_dead_peer_is_an_error(device, 2, "did not arrive within 2 seconds")
    assert torch.ones(2, device=device).sum().item() == 2  # the GPU still works


def test_a_silent_or_dead_peer_is_an_error_and_not_a_hung_gpu():
    run_ranks(check_silent_then_dead, 2, killed=[1])


def check_transformer_engine(device):
    import transformer_engine.pytorch as te
    from transformer_engine.common.recipe import Float8CurrentScaling

    def output_and_gradients(group, sequence_parallel):
        torch.manual_seed(group.rank())
        shared_options = {"tp_group": group, "tp_size": 2, "sequence_parallel": sequence_parallel}
        layers = torch.nn.Sequential(
            te.Linear(64, 128, bias=False, parallel_mode="column", **shared_options),
            te.Linear(128, 64, bias=False, parallel_mode="row", **shared_options),
        ).bfloat16()
        hidden = torch.randn(32, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
        with te.autocast(recipe=Float8CurrentScaling()):
            output = layers(hidden)
        return output, *torch.autograd.grad(output.square().sum(), [hidden, *layers.parameters()])

    routed = shared.route(device)
    for sequence_parallel in (False, True):
        ours, native = (output_and_gradients(group, sequence_parallel) for group in (routed, routed.group))
        assert all(map(torch.equal, ours, native))  # a sum of two has no order
        assert routed.counts["one-shot"] == 2  # forward and backward; sequence parallelism adds none
    assert routed.counts["native: not a sum"] > 0  # FP8's largest values


def test_transformer_engine_layers_take_the_routed_group():
    run_ranks(check_transformer_engine, 2)
