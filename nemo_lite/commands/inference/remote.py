"""A model that is split over several ranks, as one generator in the process that has the terminal."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from nemo_lite.commands.inference.kept_cache import keeping_cache
from nemo_lite.commands.inference.replier import Replier
from nemo_lite.generation.requests import Decoding, Generator, Reply, Request, all_replies
from nemo_lite.launch.ranks import run_on_ranks
from nemo_lite.parallel.collectives import gather_objects, on_first_rank

_STOP = "stop"


class _Stopped(Exception):
    pass


@dataclass(frozen=True)
class _RemoteGenerator:
    """The first rank sends a list of tokens each time that a reply grows, and then a dict of the replies."""

    connection: Connection
    ranks: Future[None]

    def __call__(self, requests: Sequence[Request], decoding: Decoding) -> Iterator[dict[int, Reply]]:
        try:
            self.connection.send(requests)
            try:
                while isinstance(received := self.connection.recv(), list):
                    if decoding.watch:
                        decoding.watch(received)
            except KeyboardInterrupt:
                self.connection.send(_STOP)
                while isinstance(self.connection.recv(), list):
                    pass
                raise
        except (EOFError, ConnectionError):
            self.ranks.result()  # This raises what has ended the ranks.
            raise
        yield received


@contextmanager
def remote_generator(replier: Replier, decoding: Decoding) -> Iterator[Generator]:
    """Ranks get no standard input, so they only generate. The socket's folder is open to this user alone."""
    with (
        TemporaryDirectory() as folder,
        Listener(address := str(Path(folder, "chat"))) as listener,
        ThreadPoolExecutor(1) as pool,
    ):
        work, timeout = partial(_serve, replier, decoding, address), replier.settings.parallel.timeout
        ranks = pool.submit(run_on_ranks, work, replier.hardware, timeout)
        ranks.add_done_callback(lambda _: _knock(address))
        with closing(listener), listener.accept() as connection, suppress(EOFError):
            connection.recv()  # The model is loaded.
            yield _RemoteGenerator(connection, ranks)
        ranks.result()


def _knock(address: str) -> None:
    """If the ranks have failed before they connected, this ends the wait for them."""
    with suppress(OSError):
        Client(address).close()


def _serve(replier: Replier, decoding: Decoding, address: str) -> None:
    control = replier.control()
    with keeping_cache(replier.loaded()) as generator:
        terminal: Any = Client(address) if control.rank() == 0 else None

        def next_job() -> Any:
            with suppress(EOFError):
                while (job := terminal.recv()) == _STOP:  # It came after its reply had ended.
                    pass
                return job

        def stop_if_asked(_is_idle: bool) -> dict[int, Request]:
            """All ranks pass here between their rounds, and so can leave a reply together."""
            if any(gather_objects(terminal is not None and terminal.poll(), control)):
                raise _Stopped
            return {}

        decoding = replace(decoding, watch=terminal and terminal.send, follow_ups=stop_if_asked)
        if terminal:
            terminal.send(None)
        while requests := on_first_rank(next_job, control):
            replies = {}
            with suppress(_Stopped):
                replies = dict(enumerate(all_replies(generator, requests, decoding)))
            if terminal:
                terminal.send(replies)
