"""The custom all-reduce over gloo ranks. test_all_reduce_gpu.py runs the `check_*` functions on a GPU."""

import hashlib
import multiprocessing
import os
import random
import signal
import tempfile
import time
import traceback
from collections import Counter
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from nemo_lite.bench import all_reduce as bench
from nemo_lite.parallel.all_reduce import AllReduce, PeerAllReduce, RoutedGroup, peer
from nemo_lite.parallel.all_reduce.base import DTYPES
from nemo_lite.parallel.all_reduce.slicing import slices
from nemo_lite.parallel.collectives import gather_objects
from nemo_lite.support.errors import NemoLiteError

THRESHOLD, BUFFER = 8 << 10, 64 << 10
SMALL = {"one_shot_max_bytes": THRESHOLD, "buffer_bytes": BUFFER, "timeout_seconds": 60}


def run_ranks(function, ranks, *args, device="cpu", killed=()):
    """Call `function(device, *args)` on every rank, and fail with their tracebacks."""
    context = multiprocessing.get_context("fork" if device == "cpu" else "forkserver")
    finished = context.Barrier(ranks - len(killed))
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            context.Process(target=_rank_main, args=(function, args, rank, ranks, device, folder, finished))
            for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + 100
        while time.monotonic() < deadline and any(process.is_alive() for process in processes):
            if any(process.exitcode == 1 for process in processes):
                break
            time.sleep(0.02)
        for process in processes:
            process.kill()
            process.join()
        expected = [-signal.SIGKILL if rank in killed else 0 for rank in range(ranks)]
        errors = "\n".join(path.read_text() for path in sorted(Path(folder).glob("error*")))
        assert [process.exitcode for process in processes] == expected, errors


def _rank_main(function, args, rank, ranks, device, folder, finished):
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    try:
        if device == "cuda":  # all ranks share device 0
            os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
            os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
            torch.cuda.set_device(0)
        dist.init_process_group(
            "gloo" if device == "cpu" else "nccl",
            init_method=f"file://{folder}/store",
            rank=rank,
            world_size=ranks,
            timeout=timedelta(seconds=90),
        )
        function(torch.device(device), *args)
        # NCCL sends from a thread of its own, so a rank that has its result may still owe its peers theirs.
        finished.wait()
    except BaseException:
        Path(folder, f"error{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)


def route(device, group=None, plugin=None, **options):
    group, plugin = group or dist.group.WORLD, plugin or PeerAllReduce(**SMALL | options)
    plugin.setup(group, device)
    return RoutedGroup(group, plugin)


def inputs(group, length, dtype, seed):
    """Every rank's message, [ranks, length]. They differ by rank, by group and by call."""
    generator = torch.Generator().manual_seed(1000 * seed + dist.get_global_rank(group, 0))
    return torch.randn(group.size(), length, generator=generator).to(dtype)


def is_the_sum(result, terms):
    """Within the error of adding in fp32 and rounding once to the dtype."""
    exact, info = terms.double().sum(0), torch.finfo(terms.dtype)
    adding = len(terms) * 2**-24 * terms.double().abs().sum(0)
    rounding = info.eps / 2 * (exact.abs() + adding).clamp(min=info.tiny)
    return bool(((result.cpu().double() - exact).abs() <= adding + rounding).all())


def check_calls(routed, device, messages):
    """Sum messages of (length, dtype) back to back, with ranks that lag at random, then judge them all."""
    terms = [inputs(routed, length, dtype, seed) for seed, (length, dtype) in enumerate(messages)]
    results = [of_ranks[routed.rank()].to(device, copy=True) for of_ranks in terms]
    lag = random.Random(dist.get_rank())
    routed.counts.clear()
    for result in results:
        if lag.random() < 0.05:
            time.sleep(0.002)
        dist.all_reduce(result, group=routed)
    routed.plugin.check()

    bits = hashlib.sha256()
    for message, result, of_ranks in zip(messages, results, terms, strict=True):
        assert is_the_sum(result, of_ranks), message
        assert torch.equal(result.cpu(), sum(of_ranks.float()).to(result.dtype)), f"order of {message}"
        bits.update(result.cpu().view(torch.uint8).numpy())
    assert len(set(gather_objects(bits.digest(), routed.group))) == 1
    limit = routed.plugin.one_shot_max_bytes
    assert routed.counts == Counter("one-shot" if r.nbytes <= limit else "two-shot" for r in results)


def mixed_messages(count):
    choose = random.Random(0)
    limits = [THRESHOLD // 4, BUFFER // 4]
    return [(choose.randint(2, choose.choice(limits)), choose.choice(DTYPES)) for _ in range(count)]


def check_sums(device, calls):
    routed = route(device)
    edges = [
        (length, dtype)
        for dtype in DTYPES
        for threshold, buffer in [(THRESHOLD // dtype.itemsize, BUFFER // dtype.itemsize)]
        for length in (3, 65, threshold - 1, threshold, threshold + 1, buffer - 1, buffer)
    ]
    check_calls(routed, device, edges + mixed_messages(calls))

    routed.counts.clear()
    terms = inputs(routed, BUFFER // 4 + 1, torch.float32, seed=0)
    result = terms[routed.rank()].to(device, copy=True)
    dist.all_reduce(result, group=routed)
    assert is_the_sum(result, terms)
    assert routed.counts == {"native: over the buffer": 1}
    routed.plugin.teardown()


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
def test_every_rank_has_the_same_sum(ranks):
    run_ranks(check_sums, ranks, 300)


def check_extreme_lengths(device):
    # Two-shot on a message so short that some ranks' slices are empty.
    check_calls(route(device, one_shot_max_bytes=0), device, [(n, torch.float32) for n in (1, 2, 65, 129)])
    default = PeerAllReduce()
    threshold, buffer = default.one_shot_max_bytes // 4, default.buffer_bytes // 4
    lengths = [1, threshold, threshold + 1, 1_000_003, buffer]
    routed = route(device, plugin=default)
    check_calls(routed, device, [(length, torch.float32) for length in lengths])
    assert default.all_reduce(torch.zeros(0, device=device))
    assert not default.all_reduce(torch.zeros(buffer + 1, device=device))


def test_extreme_lengths_and_the_default_thresholds():
    run_ranks(check_extreme_lengths, 3)


def check_groups_side_by_side(device):
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    check_calls(route(device, group), device, mixed_messages(30))


def test_groups_side_by_side():
    run_ranks(check_groups_side_by_side, 4)


def check_the_classic_fault_is_caught(device):
    def rotated_twice(length, ranks, rank):
        """The all-gather indexes by rank a list of buffers that is already rotated by rank."""
        parts = slices(length, ranks, rank)
        return [part._replace(owner=parts[part.owner].owner) for part in parts]

    routed = route(device)
    peer.slices = rotated_twice
    for length, right_on in [(THRESHOLD // 4, [True] * 3), (THRESHOLD // 4 + 1, [True, False, False])]:
        terms = inputs(routed, length, torch.float32, seed=0)
        result = terms[routed.rank()].to(device, copy=True)
        dist.all_reduce(result, group=routed)
        assert gather_objects(is_the_sum(result, terms), routed.group) == right_on
    with pytest.raises(NemoLiteError, match=r"self-check against the native all-reduce: rank 1 .*; rank 2 "):
        route(device)


def test_an_all_gather_that_is_right_only_on_rank_0_is_caught():
    run_ranks(check_the_classic_fault_is_caught, 3)


def check_it_acts_as_the_real_group(device):
    """On ranks 1 and 2 of three, so that ranks in the group differ from global ones."""
    group = dist.new_group([1, 2])
    if dist.get_rank() != 0:
        routed = route(device, group)
        _check_other_collectives(routed, device)
        _check_sums_and_fallbacks(routed, device)
    dist.all_reduce(torch.zeros(1, device=device))
    torch.zeros(1, device=device).item()


def _check_other_collectives(routed, device):
    rank = dist.get_rank() - 1
    assert routed.rank() == dist.get_rank(routed) == dist.get_group_rank(routed, rank + 1) == rank
    assert routed.size() == dist.get_world_size(routed) == 2
    assert dist.get_process_group_ranks(routed) == [1, 2]
    assert dist.get_global_rank(routed, 0) == 1
    assert dist.get_backend(routed) == dist.get_backend(routed.group)
    assert routed.group_name == routed.group.group_name

    def collectives(group):
        mine = torch.arange(4.0, device=device) + 10 * rank
        sent, gathered, scattered, swapped, coalesced = mine.clone(), *map(mine.new_zeros, (8, 2, 4, 8))
        dist.broadcast(sent, src=2, group=group)
        dist.all_gather_into_tensor(gathered, mine, group=group, async_op=True).wait()
        dist.reduce_scatter_tensor(scattered, mine, group=group)
        dist.all_to_all_single(swapped, mine, group=group)
        with dist._coalescing_manager(
            group, device if device.type == "cuda" else None, async_ops=True
        ) as calls:
            dist.all_gather_into_tensor(coalesced, mine, group=group)
        calls.wait()
        dist.barrier(group)
        return [t.tolist() for t in (sent, gathered, scattered, swapped, coalesced)], gather_objects(
            rank, group
        )

    assert collectives(routed) == collectives(routed.group)
    assert routed.report() == "All-reduce calls on the TP group: none."

    # Transformer Engine's C++ takes the group like this.
    amax = torch.tensor([rank + 1.0], device=device)
    options = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.MAX
    dist.ProcessGroup.allreduce(routed, [amax], options).wait()
    assert amax.item() == 2 and routed.counts == {"native: not a sum": 1}
    routed.counts.clear()


def _check_sums_and_fallbacks(routed, device):
    def mine(*shape, dtype=torch.float32):
        return torch.full(shape, routed.rank() + 1, dtype=dtype, device=device)

    tensor = mine(5)
    work = dist.all_reduce(tensor, group=routed, async_op=True)
    assert work.wait() and work.is_completed()
    assert tensor.tolist() == work.get_future().value()[0].tolist() == [3] * 5

    # Strides and alignment that differ by rank, and a scalar.
    whole = mine(6001)
    part = whole[1:3001] if routed.rank() else whole[1::2]
    dist.all_reduce(part, group=routed)
    assert part.eq(3).all() and whole.eq(3).sum() == 3000
    dist.all_reduce(scalar := mine(), group=routed)
    assert scalar.item() == 3

    # As with the native one, autograd does not see the write.
    leaf = mine(3).requires_grad_()
    dist.all_reduce(leaf, group=routed)
    assert leaf.tolist() == [3] * 3 and leaf._version == 0

    dist.all_reduce(largest := mine(1), dist.ReduceOp.MAX, routed)
    dist.all_reduce(integers := mine(1, dtype=torch.int64), group=routed)
    with dist._coalescing_manager(routed):
        dist.all_reduce(coalesced := mine(1), group=routed)
    assert (largest.item(), integers.item(), coalesced.item()) == (2, 3, 3)
    assert routed.report() == (
        "All-reduce calls on the TP group: 3 one-shot, 1 two-shot, 1 native: not a sum, "
        "1 native: dtype torch.int64, 1 native: several tensors."
    )


def test_the_routed_group_acts_as_the_real_one():
    run_ranks(check_it_acts_as_the_real_group, 3)


def check_many_collectives_in_a_row(device):
    routed = route(device)
    for number in range(2000):
        # Nothing keeps this tensor, so gloo's thread may be the one to free it.
        dist.broadcast(torch.zeros(1), src=0, group=routed, async_op=True)
        dist.broadcast(sent := torch.tensor([number + routed.rank()]), src=0, group=routed)
        assert sent.item() == number


def test_other_collectives_do_not_deadlock_on_the_gil():
    run_ranks(check_many_collectives_in_a_row, 2)


def check_falls_back(device, reason):
    routed = route(device)
    dist.all_reduce(tensor := torch.ones(2, device=device), group=routed)
    assert tensor.tolist() == [routed.size()] * 2
    assert routed.counts == {f"native: {reason}": 1}


def test_an_obstacle_on_one_rank_sends_all_to_the_native_collective():
    def rank_main(device):
        def forbidden(path):
            raise PermissionError(13, "Permission denied")

        if dist.get_rank() == 1:
            os.readlink = forbidden
        check_falls_back(device, "no shared memory (Permission denied)")
        if dist.get_rank() == 1:
            peer._node = lambda: ("another host", "another boot")
        check_falls_back(device, "several nodes")

    run_ranks(rank_main, 2)


def test_a_group_of_one_goes_to_the_native_collective():
    run_ranks(check_falls_back, 1, "group size outside 2 to 8")


def check_a_silent_peer_times_out(device):
    """Rank 1 comes only after rank 0 has given up. Neither may end with a wrong number."""
    for length in (3, THRESHOLD):
        routed = route(device, timeout_seconds=1)
        for rank in (0, 1):
            if rank == routed.rank():
                tensors = [torch.full((length,), float(call), device=device) for call in range(1, 21)]
                start = time.monotonic()
                with pytest.raises(NemoLiteError, match=f"rank {1 - rank}, which did not arrive within 1 s"):
                    for call, tensor in enumerate(tensors, 1):
                        dist.all_reduce(tensor, group=routed)
                        assert tensor.isnan().all() or tensor.eq(2 * call).all()
                    routed.plugin.check()
                assert 1 <= time.monotonic() - start < 10
                with pytest.raises(NemoLiteError):
                    routed.plugin.check()
            dist.barrier()


def test_a_silent_peer_times_out():
    run_ranks(check_a_silent_peer_times_out, 2)


def check_a_dead_peer_is_an_error(device, timeout_seconds, message):
    routed = route(device, timeout_seconds=timeout_seconds)
    if routed.rank() == 1:
        time.sleep(0.3)  # lets the others finish their set-up
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(NemoLiteError, match=f"waited for rank 1, which {message}"):
        dist.all_reduce(torch.ones(3, device=device), group=routed)
        routed.plugin.check()
    routed.plugin.teardown()


def test_a_dead_peer_is_noticed_before_the_timeout():
    run_ranks(check_a_dead_peer_is_an_error, 3, 600, "has exited", killed=[1])


def test_the_shared_memory_has_no_file_that_could_outlive_the_ranks():
    def rank_main(device):
        routed = route(device)
        mappings = Path("/proc/self/maps").read_text().splitlines()
        (ours,) = [line for line in mappings if "nemo-lite-all-reduce" in line]
        assert "/memfd:" in ours and ours.endswith("(deleted)")
        routed.plugin.teardown()
        assert "nemo-lite-all-reduce" not in Path("/proc/self/maps").read_text()
        dist.barrier()

    run_ranks(rank_main, 2)


class Fp32Only(AllReduce):
    def __init__(self, op=dist.ReduceOp.SUM):
        self.op = op

    def setup(self, group, device):
        self.group = group
        super().setup(group, device)

    def all_reduce(self, tensor):
        if tensor.dtype != torch.float32:
            return False
        dist.all_reduce(tensor, self.op, self.group)
        return True


def test_a_users_plugin_is_checked_and_counted():
    def rank_main(device):
        with pytest.raises(NemoLiteError, match="Fp32Only failed its self-check"):
            route(device, plugin=Fp32Only(dist.ReduceOp.MAX))
        random_state = torch.get_rng_state()
        routed = route(device, plugin=Fp32Only())
        assert torch.equal(torch.get_rng_state(), random_state)
        for dtype in DTYPES:
            dist.all_reduce(tensor := torch.ones(1, dtype=dtype), group=routed)
            assert tensor.item() == 2
        assert routed.counts == {"Fp32Only": 1, "native: declined": 2}

    run_ranks(rank_main, 2)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("one_shot_max_bytes", -1),
        ("buffer_bytes", "32MiB"),
        ("buffer_bytes", 1 << 31),
        ("timeout_seconds", 0),
        ("timeout_seconds", float("nan")),
    ],
)
def test_a_bad_option_is_refused_by_name(name, value):
    with pytest.raises(NemoLiteError, match=f"parallel.all_reduce.{name} must be"):
        PeerAllReduce(**{name: value})


@pytest.mark.parametrize("ranks", range(2, 9))
def test_slices_cover_a_message_once(ranks):
    for length in (1, 63, 64, 64 * ranks + 1, 1000):
        for rank in range(ranks):
            parts = slices(length, ranks, rank)
            assert parts[0].owner == rank
            assert sorted(parts) == slices(length, ranks, 0)
            assert [i for _, start, stop in sorted(parts) for i in range(length)[start:stop]] == [
                *range(length)
            ]


def test_the_benchmark_prints_a_row_for_each_size(capfd):
    bench.main(["--kib", "4", "512", "--rounds", "2"])
    rows = [line.split() for line in capfd.readouterr().out.splitlines()[-2:]]
    assert [row[:2] for row in rows] == [["4", "one-shot"], ["512", "two-shot"]]
    assert all(float(row[2]) > 0 and float(row[3]) > 0 for row in rows)
