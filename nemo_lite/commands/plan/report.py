"""The plan as text, a section at a time."""

import math

import numpy as np
from rich.text import Text

from nemo_lite.checkpoint.run_folder import save_periods
from nemo_lite.commands.disk import DiskNeed
from nemo_lite.commands.plan.machine import GIB, Machine
from nemo_lite.commands.plan.ranking import Choice, Ranking
from nemo_lite.commands.plan.remedies import Search
from nemo_lite.commands.plan.run import PlannedRun
from nemo_lite.commands.plan.samples import show_samples
from nemo_lite.config.schema import PrecisionSettings
from nemo_lite.engine.schedule import RateCurve
from nemo_lite.generation.pages import SHARE_FOR_THE_CACHE
from nemo_lite.memory.activations import NotEstimated
from nemo_lite.memory.budget import TENSOR_SHARE
from nemo_lite.memory.peak import reply_cache
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError

_GROUPS_SHOWN, _LAYOUTS_SHOWN = 8, 5


def show(run: PlannedRun, machine: Machine) -> None:
    _summary(run, machine)
    _heading("Rank groups")
    _groups(run)
    _heading("Padding")
    _padding(run)
    _heading("Rows")
    _lengths(run)
    run.prepared.report()
    if (
        run.prepared.settings.rewards
        or run.prepared.settings.task.tools
        or run.prepared.settings.task.environment
    ):
        _ = run.prepared.scoring  # This imports and checks them.
    if not any("left out" in warning for warning in run.prepared.data.warnings):
        console.info("No row is left out.")
    _heading("Samples")
    show_samples(run.prepared)
    _heading("Steps")
    _steps(run)
    _learning_rate(run)
    _heading("Disk")
    _disk(run)
    _heading("Memory of each rank" if machine.memory is None else "Memory of each GPU")
    try:
        fits = _memory(run, machine)
        if machine.memory is not None:
            ranking = Ranking(run, machine)
            choices = ranking.choices({}, keeps_recompute=False) if run.layout.world_size > 1 else []
            if not fits:
                _remedies(run, machine, choices)
            if fits or choices:
                _speed(run, ranking, choices, fits)
    except NotEstimated as part:
        console.info(f"Activations are not estimated for {part}.")
        console.info(
            f"Without them, the weights and the optimizer take {_amount(run.resting_in(run.layout))} or more."
        )
        fits = machine.holds(run.resting_in(run.layout))
    if not fits:
        raise NemoLiteError("The job does not fit in the GPU's memory.")


def _heading(title: str) -> None:
    if console.is_first_rank():
        console.out.print(Text(f"\n== {title}", "bold"))


def _amount(size: float) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / 2**20:.1f} MiB"


def _summary(run: PlannedRun, machine: Machine) -> None:
    prepared, runtime = run.prepared, run.runtime
    weights = sum(map(math.prod, prepared.architecture.shapes(prepared.head_size).values()))
    counts = f"{weights:,} weights, {prepared.model.updated_values():,} values trained"
    console.info(f"{prepared.settings.task.name} on {prepared.source.name}: {counts}.")
    scaling = f" ({runtime.scaling} scaling)" if runtime.scaling else ""
    console.info(
        f"{prepared.settings.trainer.num_nodes} node(s) of {machine.devices} "
        f"{'CPU rank(s)' if machine.memory is None else 'GPU(s)'}, in {runtime.precision}{scaling}, "
        f"with the {runtime.backend} back end."
    )
    for assumption in machine.assumptions:
        console.info(f"Assumed: {assumption}.")


def _groups(run: PlannedRun) -> None:
    console.info(f"Layout: {run.layout}")
    experts = run.grid.expert_groups(run.layout)
    axes = {axis.upper(): run.grid.groups(axis) for axis in run.layout.degrees}
    for name, groups in (axes | {"EP": experts["ep"], "ETP": experts["expert_tp"]}).items():
        if len(groups[0]) > 1:
            more = f" and {len(groups) - _GROUPS_SHOWN} more" if len(groups) > _GROUPS_SHOWN else ""
            console.info(f"  {name:3} {' '.join(map(str, groups[:_GROUPS_SHOWN]))}{more}")
    if run.prepared.settings.parallel.group_builder != "grid":
        console.info("These are the grid's groups: parallel.group_builder is not run, and may make others.")


def _padding(run: PlannedRun) -> None:
    layout, packing, data = run.layout, run.packing, run.prepared.settings.data
    plain = layout.length_multiple(PrecisionSettings(name="bf16"))
    reason = f"lcm(16, 2 x CP x TP) = lcm(16, {2 * layout.cp * layout.tp}) = {plain}"
    if data.pad_seq_length_to_mult is not None:
        reason = "data.pad_seq_length_to_mult says so"
    elif packing.multiple != plain:
        reason += ", and FP8 kernels need more, as they check the length that one rank holds"
    what = "pack" if packing.packed else "row"
    console.info(f"A {what}'s length is padded to a multiple of {packing.multiple}: {reason}.")
    if packing.packed and layout.cp > 1:
        console.info(
            f"Each sequence in it is padded to a multiple of {layout.sequence_multiple}, "
            "as CP cuts it into that many chunks."
        )
    if packing.packed and run.runtime.backend == "transformers":
        console.info(
            "That is if the model's rows can be packed, which a run finds out as it loads the model."
        )
    if run.prepared.has_pairs:
        console.info(f"A pair's prompt is computed {'once' if packing.share_prompt else 'twice'}.")


def _lengths(run: PlannedRun) -> None:
    data, has_targets = run.prepared.data, not run.prepared.task.has_head
    table = [
        ["", "rows", "tokens", *["targets"] * has_targets, "shortest", "median", "90%", "99%", "longest"]
    ]
    for name, split in {"train": data.train, "val": data.val, "test": data.test}.items():
        if split is not None:
            lengths = np.percentile(split.lengths, [0, 50, 90, 99, 100], method="nearest")
            counts = [
                len(split.row_starts),
                int(split.lengths.sum()),
                *[int(split.target_counts.sum())] * has_targets,
            ]
            table.append([name, *(f"{number:,}" for number in counts + lengths.tolist())])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        console.info("  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)))
    console.info(f"Lengths are tokens of one sequence, and data.max_length is {data.max_length:,}.")


def _steps(run: PlannedRun) -> None:
    order = run.prepared.order
    console.info(
        f"{run.steps:,} step(s) of up to {order.batch_size:,} rows: {run.steps / order.steps_per_epoch:.3g} "
        f"epoch(s) of {order.steps_per_epoch:,} step(s)."
    )
    if mixture := order.mixture:
        drawn = mixture.drawn_before(run.steps)
        for name, size, rows in zip(mixture.names, mixture.sizes, drawn, strict=True):
            console.info(
                f"{name} gives {rows / sum(drawn):.1%} of the rows: "
                f"{rows / max(size, 1):.3g} pass(es) over its {size:,}."
            )
    tokens = run.row_tokens[order.batch(0)]
    dealt = run.packing.deal(tokens)
    console.info(f"In the first, each of {len(dealt)} data rank(s) runs {len(dealt[0])} micro-batch(es).")
    if (layout := run.layout).pp > 1:
        hint = " parallel.vpp shortens the wait." if layout.vpp == 1 else ""
        console.info(
            f"A stage waits for the others in {layout.idle_share(len(dealt[0])):.0%} of that step.{hint}"
        )
    if fillers := sum(not rows for rank in dealt for rows in rank):
        console.info(f"{fillers} of them hold no row: raise data.global_batch_size to keep all ranks busy.")


def _learning_rate(run: PlannedRun) -> None:
    optim = run.prepared.settings.optim
    curve = RateCurve(optim, run.steps)
    turns = sorted({min(step, run.steps - 1) for step in (0, curve.warmup, curve.decay_start, run.steps)})
    rates = ", ".join(f"{curve.rate(step):.3g} in step {step + 1:,}" for step in turns)
    console.info(f"With optim.schedule={optim.schedule}, the learning rate is {rates}.")


def _disk(run: PlannedRun) -> None:
    need = DiskNeed.of(run.prepared, run.runtime, run.steps)
    checkpoints = (
        f"up to {need.checkpoints_at_once} checkpoint(s) at once, of {_amount(need.checkpoint)} each"
    )
    console.info(
        f"At most {_amount(need.most)}: the export's {_amount(need.largest_export)}, "
        f"and {checkpoints if need.checkpoints_at_once else 'no checkpoint'}."
    )
    for period in save_periods(run.prepared.settings.checkpoint, run.prepared.order.steps_per_epoch):
        console.info(f"A checkpoint is saved every {period:,} step(s).")


def _cache(run: PlannedRun, machine: Machine) -> None:
    settings, layout, longest = run.prepared.settings, run.layout, run.prepared.longest_sequence
    replies = settings.data.global_batch_size * settings.generate.samples * settings.task.steps_per_generation
    replies = math.ceil(replies * settings.task.on_policy / (layout.data_ranks * layout.cp))
    whole = reply_cache(run.prepared.architecture, run.runtime, layout, longest)
    own = reply_cache(run.prepared.architecture, run.runtime, layout, settings.generate.max_new_tokens)
    most = replies * min(own, whole) + math.ceil(replies / settings.generate.samples) * max(whole - own, 0)
    line = f"Between steps, the cache for a rank's {replies:,} replies takes up to {_amount(most)}."
    if machine.memory is not None:
        room = max(SHARE_FOR_THE_CACHE * (TENSOR_SHARE * machine.memory - run.peak.resting), 0)
        waiting = ", so if many are long, some wait" * (room < most)
        line += f" Training leaves it {_amount(room)}{waiting}."
    console.info(line)


def _memory(run: PlannedRun, machine: Machine) -> bool:
    """Returns whether the job fits."""
    fullest = run.fullest
    rows, peak = fullest.largest_rows, fullest.peak
    if fullest is not run:
        console.info(
            f"These rows need {_amount(run.peak.total)}, as the longest has "
            f"{run.prepared.data.train.lengths.max():,} tokens. The rest of the plan is for rows of "
            f"data.max_length, {run.prepared.data.max_length:,} tokens."
        )
    examples = fullest.prepared.trial_rows(fullest.packing, rows)
    lengths = np.array([[len(sequence) for sequence in row.sequences] for row in examples])
    row_tokens = fullest.packing.row_tokens(lengths, np.array([row.prompt_length for row in examples]))
    tokens = fullest.packing.micro_batch_tokens(row_tokens)
    stage = f", on pipeline stage {peak.stage + 1} of {run.layout.pp}, the fullest" * (run.layout.pp > 1)
    console.info(
        f"Estimated for the largest micro-batch, {len(examples):,} row(s) in {tokens:,} tokens{stage}:"
    )
    for name, size in (peak.items | {"Total": peak.total}).items():
        console.info(f"  {name:34}{_amount(size):>11}")
    if run.prepared.settings.task.generates:
        _cache(fullest, machine)
    if machine.memory is None:
        return True
    if run.prepared.settings.optim.offload:
        on_a_node = run.optimizer_bytes / run.prepared.settings.trainer.num_nodes
        console.info(f"The optimizer's state takes {_amount(on_a_node)} of each node's host memory.")
    room = f"{_amount(TENSOR_SHARE * machine.memory)} ({TENSOR_SHARE:.0%} of {_amount(machine.memory)})"
    if machine.holds(peak.total):
        console.info(f"It fits: tensors may take {room}.")
        return True
    console.info(f"It does NOT fit: tensors may take {room}.")
    return False


def _remedies(run: PlannedRun, machine: Machine, choices: list[Choice]) -> None:
    if machine.holds(run.peak.total):
        console.info(
            f"With no longer rows than these:\n  data.max_length={run.prepared.data.train.lengths.max()}"
        )
    search = Search(run, machine)
    remedies = search.remedies(choices[0] if choices else None)
    for remedy in remedies:
        console.info(f"{remedy.kind} ({_amount(remedy.total)}):\n  {' '.join(remedy.overrides)}")
    if not remedies:
        console.info(
            f"No layout or setting fits on up to {search.most_gpus} such GPUs, with LoRA or without. "
            "Lower data.max_length, or choose a smaller model."
        )
    if run.prepared.settings.parallel.groups:
        console.info("Only layouts that keep parallel.groups were tried.")


def _speed(run: PlannedRun, ranking: Ranking, choices: list[Choice], fits: bool) -> None:
    settings = run.prepared.settings

    def figures(seconds: float) -> str:
        rate = ranking.speed.tokens / seconds / run.layout.world_size
        hours = f", {seconds * run.steps / 3600:.3g} hours" * (not ranking.is_at_max_length)
        return f"{rate:,.0f} tokens/s a GPU{hours}"

    _heading("Speed, estimated for H100s")
    if ranking.is_at_max_length:
        console.info("Every row is taken to have data.max_length. With data.train, the hours follow.")
    if settings.task.generates:
        console.info("Every answer is taken to have generate.max_new_tokens, and a reward to take no time.")
    if fits:
        seconds = ranking.seconds(run)
        console.info(f"This run: {seconds:.3g} s a step, {figures(seconds)}.")
    if choices:
        console.info("The fastest layouts that fit these GPUs. parallel=auto takes the first:")
    for choice in choices[:_LAYOUTS_SHOWN]:
        overrides = " ".join(choice.words(settings))
        console.info(f"  {figures(choice.seconds)}, {_amount(choice.peak)}: {overrides}")
