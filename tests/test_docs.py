"""The manual's commands, Python blocks and links. A new page or command is picked up as it is."""

import csv
import io
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from omegaconf import OmegaConf

from nemo_lite import load_config
from nemo_lite.bench.cases import CASES
from nemo_lite.bench.commands import CASES as COMMANDS
from nemo_lite.cli import main
from nemo_lite.config.parse import parse
from tests.models import FAMILIES, make_model, train, write_rows
from tests.rows import make_rows

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SCRIPT = re.compile(r"(?:recipes|tools)/(\w+)\.py")
STEPS, MOST_RANKS = 2, 4
# test_how_tos.py follows these.
HOW_TOS = ("rewards", "tool-calling", "reasoning", "rejection-sampling", "harness", "grpo", "distillation")

# They install, are other programs, or need a cluster or a GPU.
# A command of ours behind one of them is still parsed.
NOT_RUN = (
    "pip ",
    "tools/run ",
    "tar ",
    "hf ",
    "vllm ",
    "python llama_cpp_python",
    "micromamba ",
    "nemo-lite-torchrun ",
    "srun ",
    "sbatch ",
    "pytest ",
    "python -m tests.",
    "nemo-lite bench",
)


def blocks(page, *languages):
    return [text for language, text in BLOCK.findall(page.read_text()) if language in languages]


def ours(words):
    """The arguments for `main`, if the line has a command of ours."""
    for place, word in enumerate(words):
        if Path(word).name == "nemo-lite":
            return words[place + 1 :]
        if script := SCRIPT.fullmatch(word):
            assert (ROOT / word).is_file()
            return [script[1], *words[place + 1 :]]
    return None


def commands(page):
    """Each line's words. Of a batch script, and of a block that may be output, only our own commands."""
    for language, text in BLOCK.findall(page.read_text()):
        is_typed = language == "bash" and not text.startswith("#!")
        for line in text.replace("\\\n", " ").splitlines():
            if is_typed or (language in ("", "bash") and re.search(r"nemo-lite \w|python \w+/", line)):
                words = shlex.split(re.sub(r"^(\w+=\S+ +)+| &$", "", line), comments=True)
                yield from [words] * bool(words)


def pages_with(find):
    pages = [page for page in PAGES if page.stem not in HOW_TOS and list(find(page))]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return make_model(folder / "language")


def values(arguments):
    return dict(word.split("=", 1) for word in arguments if "=" in word)


def write_data(path, task, given):
    rows = make_rows(task, count=12)
    if task == "sft" and path.suffix == ".jsonl":
        roles = ("user", "assistant")
        turns = [zip(roles, row.values(), strict=True) for row in rows]
        rows = [{"messages": [{"role": role, "content": text} for role, text in each]} for each in turns]
    rows = [{given.get(f"+data.columns.{name}", name): cell for name, cell in row.items()} for row in rows]
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    else:
        write_rows(path, rows)


def write_bank_questions(intents):
    """Made-up rows in the columns of the walkthrough's files."""
    rows = [(f"Question {number}?", json.loads(intents)[0]) for number in range(56)]
    for name in ("train.csv", "test.csv"):
        with open(name, "w", newline="") as file:
            csv.writer(file).writerows([("text", "category"), *rows])


def task_of_model(path):
    return OmegaConf.load(Path(path).parent / "config.yaml").task.name


def with_stand_ins(arguments, model):
    """Makes the files that a command names, unless an earlier command of its page has."""
    command, given = arguments[0], values(arguments)
    if command == "compare":
        return arguments
    task = given.get("task") or given.get("experiment", "sft").split("_lora")[0]
    missing = [key for key in ("model.path", "model.reference") if not Path(given.get(key, ".")).exists()]
    if "parallel.ep" in given:
        model = make_model(Path("experts"), **FAMILIES["qwen3_moe"] | {"num_experts": 8})
    changed = dict.fromkeys(missing, model)
    if command == "predict" and not changed and task_of_model(given["model.path"]) == "seq_cls":
        task = "seq_cls"
    for key in {"data.train", "data.val", "data.test"} & set(given):
        for name in given[key].strip("[]").split(","):
            if not (path := Path(name.replace("*", "part"))).exists():
                write_data(path, task, given)

    ranks = given.get("trainer.devices", "1").split(",")
    is_large = not all(count.isdigit() and int(count) <= MOST_RANKS for count in ranks)
    gpu_words = {"precision=fp8", "model.backend=te", "trainer.accelerator=gpu"}
    if command in ("train", "verify") and (is_large or gpu_words & set(arguments)):
        command = "plan"
    if command in ("train", "evaluate", "predict", "chat", "verify"):
        changed["trainer.accelerator"] = "cpu"
    if command == "train":
        changed["trainer.max_steps"] = STEPS
    kept = [word for word in arguments[1:] if word.partition("=")[0] not in changed]
    kept = [re.sub(r"step-\d+", f"step-{STEPS:06}", word) for word in kept]
    return [command, *kept, *(f"{key}={value}" for key, value in changed.items())]


def check_without_running(arguments):
    overrides = [word for word in arguments if "=" in word]
    if arguments[0] == "bench":
        names = [word for word in " ".join(arguments[1:]).split("--")[0].split() if "=" not in word]
        if names[:1] == ["commands"]:
            assert set(names[1:]) <= set(COMMANDS)
            return
        assert set(names) <= {"all", "all-reduce", "generate", "online", "rank", *CASES}
        overrides = ["task=dpo"] * any(name.startswith("dpo") for name in names) + overrides
    parse(load_config(overrides))


@pages_with(commands)
def test_the_commands_run(page, model, monkeypatch, capfd):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    for text in blocks(page, "yaml"):
        if name := re.match(r"# (\S+\.yaml)\n", text):
            Path(name[1]).write_text(text)
    if page.stem == "walkthrough":
        test_the_python_blocks_run(page)
    for words in commands(page):
        line, arguments = " ".join(words), ours(words)
        if words[0] == "cd":
            monkeypatch.chdir(shutil.copytree(ROOT / words[1], words[1]))
        elif f"{line} ".startswith(NOT_RUN):
            if arguments:
                check_without_running(arguments)
        else:
            assert arguments, f"{line} is no command of ours, and is not in NOT_RUN"
            status = main(with_stand_ins(arguments, model))
            assert status == 0, f"{line}\n{capfd.readouterr().err}"


@pages_with(lambda page: blocks(page, "python"))
def test_the_python_blocks_run(page):
    if page.stem == "walkthrough":
        write_bank_questions(re.search(r"INTENTS = (.+)", page.read_text())[1])
    if page.stem == "serving":
        train(Path("runs/dpo"), "trainer.max_steps=1")
    for text in blocks(page, "python"):
        names = {"__name__": "__main__"}
        exec(compile(text, page.name, "exec"), names)
        if "result" in names:
            assert (names["result"].hf_dir / "config.json").is_file()


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", BLOCK.sub("", page.read_text())):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()
