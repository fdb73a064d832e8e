"""`train`, `evaluate` and `predict`: each checks its config, and only then imports what is slow."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from nemo_lite.checkpoint.run_folder import RunFolder
from nemo_lite.commands.results.plot import save_plot
from nemo_lite.commands.results.summary import write_card_of_run
from nemo_lite.config import unused_keys
from nemo_lite.config.parse import check_monitors, parse
from nemo_lite.config.sampling import check_sampling
from nemo_lite.launch.placement import Placement
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.support.startup import few_full_collections

Callables = Sequence[Callable[..., Any]]


@dataclass(frozen=True)
class RunResult:
    output_dir: Path
    hf_dir: Path
    metrics: dict[str, float]  # Those of the model in `hf_dir`, with its `step`.


@few_full_collections()
def train(
    config: DictConfig,
    callbacks: Sequence[Any] = (),
    rewards: Callables = (),
    tools: Callables = (),
    environment: Any = None,
    max_turns: int | None = None,
) -> RunResult:
    """Run a recipe. With several ranks, the callbacks get the first rank's `state_dict()` back."""
    config = copy.deepcopy(config)
    if max_turns is not None:
        OmegaConf.update(config, "task.max_turns", max_turns, force_add=True)
    settings = parse(config)
    unused_keys.check_for_training(settings)
    check_sampling(settings, bool(rewards), trains=True)
    if not callbacks:
        check_monitors(settings)
    if settings.resume is None and settings.output_dir is not None and Placement.from_launcher() is None:
        RunFolder(Path(settings.output_dir).expanduser()).check_free_to_train(can_resume=True)
    # torch is slow to import, so mistakes are reported first.
    from nemo_lite.commands.train.run import launch
    from nemo_lite.training.scoring import Functions

    folder, metrics = launch(config, settings, list(callbacks), Functions(rewards, tools, environment))
    if console.is_first_rank():
        write_card_of_run(folder, settings.model.path)
        if _needs_plot(folder):
            save_plot(folder.plot, {"": folder})
    return RunResult(folder.path, folder.hf, metrics)


def _needs_plot(folder: RunFolder) -> bool:
    """A finished run that is asked for again keeps its plot."""
    plot, metrics = folder.plot, folder.metrics
    return metrics.exists() and (not plot.exists() or plot.stat().st_mtime_ns < metrics.stat().st_mtime_ns)


@few_full_collections()
def evaluate(config: DictConfig, rewards: Callables = ()) -> None:
    config = copy.deepcopy(config)
    settings = parse(config)
    unused_keys.check_for_evaluation(settings)
    check_sampling(settings, bool(rewards), trains=False)
    from nemo_lite.commands.inference.evaluate import launch

    launch(config, settings, rewards)


@few_full_collections()
def predict(config: DictConfig, rewards: Callables = ()) -> None:
    """A model with a head scores the rows, and a language model replies to them."""
    config = copy.deepcopy(config)
    settings = parse(config)
    unused_keys.check_for_prediction(settings)
    from nemo_lite.commands.inference import generate, score
    from nemo_lite.engine.trained_model import open_trained

    settings, source = open_trained(settings)
    if source.head_size is not None or settings.task.spec.has_head or settings.data.columns.get("candidates"):
        if rewards:
            raise NemoLiteError("A model with a head scores the rows itself, so it has no use for rewards.")
        unused_keys.check_for_scoring(settings)
        score.launch(config, settings, source)
    else:
        unused_keys.check_for_generation(settings)
        generate.launch(config, settings, source, rewards)
