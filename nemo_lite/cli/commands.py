"""One function for each command. Each delays its slow imports, and some return an exit status."""

from argparse import Namespace
from functools import partial

from nemo_lite.cli.hydra_app import HydraApp
from nemo_lite.commands import supervisor
from nemo_lite.commands.results.compare import compare_runs
from nemo_lite.commands.sweep import Sweep
from nemo_lite.config.compose import load_config
from nemo_lite.config.instantiate import escaped
from nemo_lite.config.parse import parse
from nemo_lite.config.unused_keys import check_for_chat
from nemo_lite.support import lock
from nemo_lite.support.errors import NemoLiteError


def train(arguments: Namespace) -> int:
    app = HydraApp(arguments)
    if not app.is_sweep:
        app.run(supervisor.train)
        return 0
    sweep = Sweep()
    try:
        app.sweep(sweep.run_job)
    finally:  # After a signal, the jobs that had ended are still reported.
        sweep.report()
    return int(sweep.has_failures)


def evaluate(arguments: Namespace) -> None:
    HydraApp(arguments).run(supervisor.evaluate)


def predict(arguments: Namespace) -> None:
    HydraApp(arguments).run(supervisor.predict)


def chat(arguments: Namespace) -> None:
    config = load_config(arguments.overrides)
    if config.model.path is not None or arguments.model.startswith("model.path="):
        raise NemoLiteError("chat takes its model as the first argument, as in `nemo-lite chat runs/sft`.")
    config.model.path = escaped(arguments.model)
    settings = parse(config)
    check_for_chat(settings)
    from nemo_lite.commands.inference.chat import chat

    chat(settings, arguments.system, [name for each in arguments.tools for name in each.split(",")])


def compare(arguments: Namespace) -> None:
    compare_runs(arguments.runs, arguments.plot.expanduser())


def plan(arguments: Namespace) -> None:
    from nemo_lite.commands.plan import main

    HydraApp(arguments).run(partial(main, gpu_memory=arguments.gpu_memory))


def verify(arguments: Namespace) -> int:
    from nemo_lite.commands.verify import main

    return int(HydraApp(arguments).run(partial(main, shrink=arguments.shrink)) is False)


def export(arguments: Namespace) -> None:
    out = arguments.out.expanduser().resolve()
    # Two exports could both find the folder empty, so this lock is held from the check to the last file.
    with lock.locked(out.with_name(f".{out.name}.export-lock"), str(arguments.out)):
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise NemoLiteError(f"{arguments.out} exists already. Name a new or empty folder.")
        from nemo_lite.commands.results.export import export_run

        path, cache = arguments.checkpoint.expanduser(), parse(load_config()).cache_path
        export_run(
            path, out, cache, base_model=arguments.base_model, dtype=arguments.dtype, best=arguments.best
        )


def bench(argv: list[str]) -> None:
    from nemo_lite.bench import main

    main(argv)
