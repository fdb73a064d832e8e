"""`nemo-lite-torchrun` is torchrun, but it gives the ranks time to save when a signal stops the job.

torchrun kills them 30 seconds after the signal, and before torch 2.15 it has no option for that.
"""

import os
from typing import Any

from torch.distributed import run
from torch.distributed.elastic.multiprocessing import PContext

SECONDS_TO_SAVE = 1800


def main() -> None:
    close = PContext.close

    def close_after_the_save(ranks: PContext, death_sig: Any = None, timeout: int = 30) -> None:
        # Without a signal a rank has failed, and the others cannot save without it.
        close(ranks, death_sig, timeout if death_sig is None else max(timeout, SECONDS_TO_SAVE))

    PContext.close = close_after_the_save  # type: ignore[assignment]
    os.environ.setdefault("PET_SIGNALS_TO_HANDLE", "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1")
    run.main()
