"""The one `ProcessGroupCollection` that every layer, loader and reduction is handed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection, resolve_gtp_remat_group

from nemo_lite.config.schema import ParallelSettings
from nemo_lite.parallel.collectives import gather_objects
from nemo_lite.parallel.grid import AXES, Groups, RankGrid
from nemo_lite.parallel.layout import Layout
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError

GroupBuilder = Callable[[dict[str, int]], ProcessGroupCollection]

_AXIS_FIELDS = {"tp": "tp", "cp": "cp", "gtp": "gtp_remat", "dp": "dp", "pp": "pp"}
_FIELD_AXES = {field: (axis,) for axis, field in _AXIS_FIELDS.items()} | {
    "dp_cp": ("dp", "cp"),
    "dp_gtp_remat": ("dp", "gtp"),
    "dp_cp_gtp_remat": ("dp", "cp", "gtp"),
    "mp": ("tp", "gtp", "pp"),
    "intra_dist_opt": AXES,
}


_made: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()


@dataclass(frozen=True)
class ProcessGroups:
    layout: Layout
    collection: ProcessGroupCollection
    world: dist.ProcessGroup  # This one is for tensors on the run's device.
    control: dist.ProcessGroup  # Decisions and objects go over gloo, so that they never wait for the GPU.
    experts: dist.ProcessGroup  # The EP and expert TP ranks, which exchange tokens.
    experts_control: dist.ProcessGroup  # The same ranks, over gloo.

    @property
    def data_rank(self) -> int:
        return self.collection.dp_gtp_remat.rank()


def build_groups(
    layout: Layout,
    parallel: ParallelSettings,
    backend: str,
    control: dist.ProcessGroup,
    own: ProcessGroupCollection | None,
) -> ProcessGroups:
    """Complete a user's `own` collection, or make one from `parallel.order` and `parallel.groups`."""
    if own is not None and parallel.groups:
        raise NemoLiteError("Give either parallel.groups or a ProcessGroupCollection of your own, not both.")
    kept = {} if own is None else _users_groups(own, layout, control)
    members = {field: _members(group, control) for field, group in kept.items()}
    given: dict[Any, Groups] = {axis: members[field] for axis, field in _AXIS_FIELDS.items() if field in kept}
    grid = RankGrid.build(layout, parallel.order, given or parallel.groups)
    for field, groups in members.items():
        if groups != (expected := grid.groups(*_FIELD_AXES[field])):
            raise NemoLiteError(f"The collection's {field} groups are {groups}; its axes give {expected}.")

    def make_groups(groups: Groups, purpose: str = "model", backend: str = backend) -> Any:
        """Every rank must take part in making every group. This returns the one that it belongs to."""
        made = [group_of(ranks, backend, parallel, purpose) for ranks in groups]
        return next(
            (group for group, ranks in zip(made, groups, strict=True) if dist.get_rank() in ranks), None
        )

    fields = {
        field: kept.get(field) or make_groups(grid.groups(*axes)) for field, axes in _FIELD_AXES.items()
    }
    alone = make_groups([[rank] for rank in range(layout.world_size)])
    # In a group that they shared with DP, the experts' exchanges would queue behind the gradients' buckets.
    expert_groups = {
        name: make_groups(groups, "experts" if name != "expert_dp" and len(groups[0]) > 1 else "model")
        for name, groups in grid.expert_groups(layout).items()
    }
    collection = ProcessGroupCollection(
        **fields,
        embd=make_groups([sorted({stages[0], stages[-1]}) for stages in grid.groups("pp")]),
        # A field left unset would mean the global group, so even those that nothing reads are set.
        pos_embd=alone,
        ep=expert_groups["ep"],
        expt_tp=expert_groups["expert_tp"],
        expt_dp=expert_groups["expert_dp"],
        expt_gtp_remat=None,
        tp_ep_pp=fields["mp"],
    )
    experts = hosts = expert_groups["experts"]
    if layout.expert_ranks > 1:
        hosts = make_groups(grid.expert_groups(layout)["experts"], "experts", "gloo")
    return ProcessGroups(layout, collection, fields["intra_dist_opt"], control, experts, hosts)


def group_of(ranks: Sequence[int], backend: str, parallel: ParallelSettings, purpose: str = "model") -> Any:
    """A group costs threads or GPU memory for as long as the ranks live, so axes and later runs share it."""
    made = _made.setdefault(dist.group.WORLD, {})
    key = (tuple(ranks), backend, parallel.timeout_minutes, purpose)
    if key not in made:
        made[key] = dist.new_group(list(ranks), parallel.timeout, backend)
    return made[key]


def _users_groups(own: ProcessGroupCollection, layout: Layout, control: dist.ProcessGroup) -> dict[str, Any]:
    if not isinstance(own, ProcessGroupCollection):
        raise NemoLiteError(f"The group builder returned {type(own).__name__}, not a ProcessGroupCollection.")
    groups = {field: vars(own).get(field) for field in _FIELD_AXES}
    if "gtp_remat" not in vars(own):
        groups["gtp_remat"] = resolve_gtp_remat_group(own, is_expert=False)
        if groups["gtp_remat"] is not None:
            console.warn("The ProcessGroupCollection sets no gtp_remat, so Megatron's global group is used.")
    groups = {field: group for field, group in groups.items() if isinstance(group, dist.ProcessGroup)}
    everyones = gather_objects(sorted(groups), control)
    if layout.gtp > 1 and not all("gtp_remat" in fields for fields in everyones):
        raise NemoLiteError(f"parallel.gtp={layout.gtp}, but the collection has no gtp_remat group.")
    if any(fields != everyones[0] for fields in everyones):
        raise NemoLiteError(f"The ranks' collections set different groups: {everyones}.")
    return groups


def _members(group: dist.ProcessGroup, control: dist.ProcessGroup) -> Groups:
    return [
        list(ranks)
        for ranks in sorted(set(gather_objects(tuple(dist.get_process_group_ranks(group)), control)))
    ]
