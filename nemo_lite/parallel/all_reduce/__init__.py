"""A plugin that serves the TP group's all-reduces, and the group that hands them to it."""

from nemo_lite.parallel.all_reduce.base import AllReduce
from nemo_lite.parallel.all_reduce.peer import PeerAllReduce
from nemo_lite.parallel.all_reduce.routed_group import RoutedGroup

__all__ = ["AllReduce", "PeerAllReduce", "RoutedGroup"]
