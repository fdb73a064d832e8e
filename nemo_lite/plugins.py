"""The public classes of the strategy's plugins. docs/extending.md shows how to write one."""

from nemo_lite.parallel.all_reduce import AllReduce, PeerAllReduce

__all__ = ["AllReduce", "PeerAllReduce"]
