"""The Triton kernels. Each call is one launch of BLOCKS blocks on every rank.

Block b handles the same tiles on every rank, so it only ever waits for its peers' block b.

tensor        this rank's flat message, summed in place
buffers       every rank's buffer, in rank order; `mine` is this rank's
flag_table    the address of every rank's int32 flags, [BLOCKS, MAX_RANKS]: the last barrier that
              each block of each peer has reached
barrier       the number of the call's first barrier; it wraps
missing       0, or 1 + the peer for which a wait timed out. From then on this rank's kernels touch no
              shared memory and give NaN, so that neither it nor a late peer gets a wrong number
"""

# Triton reads annotations as types of its own, so only constants have them.
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

BLOCKS = tl.constexpr(32)  # These are few enough to be resident together, beside other kernels.
THREADS = tl.constexpr(512)
TILE = tl.constexpr(4096)
MAX_RANKS = tl.constexpr(8)

_RUNTIME_VALUES = ["rank", "barrier", "timeout_ms"]


@triton.jit
def _store_release(address, value, mask):
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.s32 p, $3, 0; @p st.release.sys.global.s32 [$1], $2; mov.s32 $0, 0; }",
        "=r,l,r,r",
        [address, value, mask.to(tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def _load_acquire(address, mask):
    return tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.s32 p, $2, 0; mov.s32 $0, 0; @p ld.acquire.sys.global.s32 $0, [$1]; }",
        "=&r,l,r",
        [address, mask.to(tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def _meet_peers(flag_table, missing, rank, barrier, timeout_ms, RANKS: tl.constexpr):
    """Publish this block's writes and wait for its peers'. Returns whether all of them came."""
    peer = tl.arange(0, THREADS)  # Each peer gets a thread.
    is_peer = peer < RANKS
    row = tl.program_id(0) * MAX_RANKS
    theirs = tl.load(flag_table + peer, mask=is_peer, other=0) + 4 * (row + rank)
    ours = tl.load(flag_table + rank) + 4 * (row + peer)
    tl.debug_barrier()
    _store_release(theirs, barrier, is_peer)
    deadline = globaltimer() + timeout_ms.to(tl.int64) * 1_000_000
    # 0: all came. 1: waiting. 2 + peer: timed out. As a reduction it is the same in every thread.
    state = 1
    while state == 1:
        # A peer is at most one barrier behind or ahead. Asking "behind?" by equality survives a wrap.
        behind = is_peer & (_load_acquire(ours, is_peer) == barrier - 1)
        state = tl.max(tl.where(behind, tl.where(globaltimer() > deadline, 2 + peer, 1), 0))
    tl.debug_barrier()
    if state != 0:
        tl.atomic_max(missing, state - 1)
    return state == 0


@triton.jit
def _never_timed_out(missing):
    # One thread makes an atomic for the whole block. Plain loads could split the block's threads.
    return tl.atomic_or(missing, 0, sem="relaxed") == 0


@triton.jit
def _copy(source, target, start, stop):
    for tile in range(start + tl.program_id(0) * TILE, stop, BLOCKS * TILE):
        index = tl.multiple_of(tile, 16) + tl.arange(0, TILE)
        tl.store(target + index, tl.load(source + index, mask=index < stop), mask=index < stop)


@triton.jit
def _sum_in_order(buffers, target, start, stop):
    for tile in range(start + tl.program_id(0) * TILE, stop, BLOCKS * TILE):
        index = tl.multiple_of(tile, 16) + tl.arange(0, TILE)
        total = tl.load(buffers[0] + index, mask=index < stop).to(tl.float32)
        for peer in tl.static_range(1, len(buffers)):
            total += tl.load(buffers[peer] + index, mask=index < stop).to(tl.float32)
        tl.store(target + index, total, mask=index < stop)


@triton.jit
def _fill_with_nan(target, start, stop):
    for tile in range(start + tl.program_id(0) * TILE, stop, BLOCKS * TILE):
        index = tile + tl.arange(0, TILE)
        tl.store(target + index, tl.full([TILE], float("nan"), tl.float32), mask=index < stop)


@triton.jit(do_not_specialize=_RUNTIME_VALUES)
def one_shot(tensor, length, buffers, mine, flag_table, missing, rank, barrier, timeout_ms):
    """Every rank sums the whole message."""
    ok = _never_timed_out(missing)
    if ok:
        _copy(tensor, mine, 0, length)
        ok = _meet_peers(flag_table, missing, rank, barrier, timeout_ms, len(buffers))
    if ok:
        _sum_in_order(buffers, tensor, 0, length)
    else:
        _fill_with_nan(tensor, 0, length)


@triton.jit(do_not_specialize=_RUNTIME_VALUES)
def two_shot(
    tensor, length, owners, starts, width, buffers, mine, flag_table, missing, rank, barrier, timeout_ms
):
    """Every rank sums slice 0, its own, and then reads slice i, at `starts[i]`, from buffer `owners[i]`."""
    ok = _never_timed_out(missing)
    if ok:
        for i in tl.static_range(len(starts)):
            _copy(tensor, mine, starts[i], tl.minimum(starts[i] + width, length))
        ok = _meet_peers(flag_table, missing, rank, barrier, timeout_ms, len(buffers))
    if ok:
        _sum_in_order(buffers, mine, starts[0], tl.minimum(starts[0] + width, length))
        ok = _meet_peers(flag_table, missing, rank, barrier + 1, timeout_ms, len(buffers))
    for i in tl.static_range(len(starts)):
        if ok:
            _copy(owners[i], tensor, starts[i], tl.minimum(starts[i] + width, length))
        else:
            _fill_with_nan(tensor, starts[i], tl.minimum(starts[i] + width, length))
