"""The reference of the definitions: TRL's and transformers' trainers in fp32 on a CPU, one batch a step."""

import contextlib
import logging
import math
import tempfile
from unittest import mock

import datasets
import torch
import transformers
import trl

_TRL = {"sft": "SFT", "dpo": "DPO", "kto": "KTO", "reward": "Reward"}


def run_reference(
    task, model_dir, rows, *, global_batch_size, steps, lr, weight_decay, clip_grad, eps, **trl_options
):
    """Train on `rows` in their order; return each step's loss and gradient norm, and the final weights.

    For `reward` and `seq_cls`, `model_dir` already has its `score` head.
    """
    with tempfile.TemporaryDirectory() as output_dir, quiet():
        trainer = build_trainer(
            task,
            model_dir,
            rows,
            output_dir=output_dir,
            per_device_train_batch_size=global_batch_size,
            max_steps=steps,
            learning_rate=lr,
            weight_decay=weight_decay,
            max_grad_norm=clip_grad or math.inf,
            adam_epsilon=eps,
            **trl_options,
        )
        trainer.train()
    logs = [log for log in trainer.state.log_history if "loss" in log]
    weights = {name: tensor.detach().clone() for name, tensor in trainer.model.state_dict().items()}
    return [log["loss"] for log in logs], [log["grad_norm"] for log in logs], weights


def build_trainer(task, model_dir, rows, **options):
    arguments = {
        "use_cpu": True,
        "bf16": False,
        "activation_checkpointing": False,
        "train_sampling_strategy": "sequential",
        "optim": "adamw_torch",
        "adam_beta1": 0.9,
        "adam_beta2": 0.999,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    } | options
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_dir)
    parts = {"model": load_model(task, model_dir), "processing_class": tokenizer}
    if task == "seq_cls":
        trainer = transformers.Trainer(
            args=transformers.TrainingArguments(**arguments),
            train_dataset=_classifier_rows(rows, tokenizer, parts["model"].config),
            **parts,
        )
    else:
        if task in ("dpo", "kto"):
            parts["ref_model"] = load_model(task, model_dir)
        # KTO shuffles its rows once, whatever the sampler.
        with mock.patch.object(datasets.Dataset, "shuffle", lambda self, **_: self):
            trainer = getattr(trl, f"{_TRL[task]}Trainer")(
                args=getattr(trl, f"{_TRL[task]}Config")(**{"max_length": None} | arguments),
                train_dataset=datasets.Dataset.from_list(rows),
                **parts,
            )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def load_model(task, model_dir):
    has_head = task in ("reward", "seq_cls")
    auto = transformers.AutoModelForSequenceClassification if has_head else transformers.AutoModelForCausalLM
    model, report = auto.from_pretrained(model_dir, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"], f"{model_dir} lacks {report['missing_keys']}, which would be random"
    return model


@contextlib.contextmanager
def quiet():
    with contextlib.ExitStack() as restore:
        for library in (datasets.utils.logging, transformers.utils.logging):
            if library.is_progress_bar_enabled():
                library.disable_progress_bar()
                restore.callback(library.enable_progress_bar)
        restore.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        yield


def _classifier_rows(rows, tokenizer, config):
    """Labels are classes (indices, or names in `label2id`), lists of classes, or floats."""
    # transformers pools the last token that is not its pad id.
    assert tokenizer.pad_token_id not in (None, tokenizer.eos_token_id), "needs a pad token other than EOS"
    config.pad_token_id = tokenizer.pad_token_id
    labels = [row["label"] for row in rows]
    values = [value for label in labels for value in (label if isinstance(label, list) else [label])]
    if config.problem_type is None:
        kind = "multi" if isinstance(labels[0], list) else "single"
        is_regression = any(isinstance(value, float) for value in values)
        config.problem_type = "regression" if is_regression else f"{kind}_label_classification"

    def index(label):
        return config.label2id[label] if isinstance(label, str) else label

    def encode(label):
        if config.problem_type == "regression":
            return torch.tensor(label, dtype=torch.float32).tolist()
        if config.problem_type == "single_label_classification":
            return index(label)
        return [float(column in map(index, label)) for column in range(config.num_labels)]

    def tokens(row):
        if "text" in row:
            return tokenizer(row["text"])["input_ids"]
        return tokenizer.apply_chat_template(row["messages"], return_dict=True)["input_ids"]

    return datasets.Dataset.from_list(
        [{"input_ids": tokens(row), "labels": encode(row["label"])} for row in rows]
    )
