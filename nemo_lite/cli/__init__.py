"""The `nemo-lite` command. Nothing here imports torch until the arguments and the config are checked."""

import os
import signal
import sys
from collections.abc import Sequence

from nemo_lite.cli import commands
from nemo_lite.cli.arguments import build_parser
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError, Preempted
from nemo_lite.support.startup import few_full_collections

_INTERRUPTED = 128 + signal.SIGINT


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    # A `_target_` may name a module in the working directory. It comes last, so that it hides no library.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return _run(list(sys.argv[1:] if argv is None else argv)) or 0
    except (NemoLiteError, OSError) as error:
        console.error(str(error))
        return error.exit_status if isinstance(error, Preempted) else 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    except SystemExit as leaving:
        if isinstance(leaving.__context__, KeyboardInterrupt):  # Lightning turns Ctrl-C into an exit.
            return _INTERRUPTED
        if isinstance(leaving.code, int):  # argparse exits after --help.
            return leaving.code
        raise


@few_full_collections()
def _run(argv: list[str]) -> int | None:
    if argv[:1] == ["bench"]:  # The benchmark reads its own arguments.
        commands.bench(argv[1:])
        return 0
    parser, parsers = build_parser()
    if not argv or argv[0] not in parsers:
        parser.parse_args(argv or ["--help"])  # This prints the help or the version, or names the mistake.
    arguments = parsers[argv[0]].parse_intermixed_args(argv[1:])
    return getattr(commands, argv[0])(arguments)
