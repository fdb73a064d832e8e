"""What to tell a user who writes an option of TRL, transformers, axolotl or Megatron-SWIFT.

docs/other-trainers.md has the same map as tables.
"""

# Our way to say it, and the other trainers' names for it.
_EQUIVALENTS = {
    "model.path": "model_name_or_path model_name base_model model_id load adapters lora_model_dir",
    "model.revision": "model_revision",
    "model.reference": "ref_model ref_model_name_or_path ref_load",
    "model.recompute=full": (
        "gradient_checkpointing activation_checkpointing recompute_granularity recompute_method "
        "recompute_num_layers"
    ),
    "model.quantize=nf4, with peft=lora": "load_in_4bit load_in_8bit bnb_4bit_quant_type quant_bits",
    "model.freeze, which names the tensors to leave as they are": (
        "freeze_parameters freeze_parameters_regex unfrozen_parameters trainable_parameters"
    ),
    "model.new_tokens": "special_tokens new_special_tokens add_special_tokens additional_special_tokens",
    "model.router_aux_loss_coef": "moe_aux_loss_coeff",
    "task=sft, dpo, kto, reward or seq_cls": "rlhf_type rl stage task_type",
    "loss=NAME, as in loss=ipo": "loss_type",
    "loss=mix with loss.weights": "loss_weights",
    "loss.beta": "beta rl_beta dpo_beta pref_beta",
    "loss.label_smoothing, with loss=robust": "label_smoothing",
    "task=seq_cls, which finds the classes in the rows": "num_labels",
    "data.train": "dataset datasets dataset_name train_dataset train_file data_files",
    "data.val": "eval_dataset val_dataset validation_file",
    "data.val_fraction": "val_set_size split_dataset_ratio val_size",
    "+data.columns.text=YOUR_COLUMN": "dataset_text_field",
    "data.max_length": (
        "max_seq_length max_seq_len sequence_len seq_length cutoff_len max_prompt_length "
        "max_completion_length"
    ),
    "data.overlong": "truncation_strategy truncation_mode",
    "data.chat_template": "chat_template_path template",
    "data.num_workers": "dataset_num_proc",
    "data.weights": "interleave_probs interleave_prob interleave_datasets probabilities",
    "data.max_rows": "max_samples max_train_samples",
    "data.shuffle": "shuffle_dataset dataset_shuffle",
    "data.global_batch_size for the rows of a step, over all ranks": (
        "batch_size train_batch_size per_device_train_batch_size per_device_eval_batch_size"
    ),
    "data.global_batch_size: a step covers that many rows, in as many micro-batches as it takes": (
        "gradient_accumulation_steps"
    ),
    "data.padding_free, which is on by default: rows are packed, and never attend to each other": (
        "packing sample_packing packing_strategy"
    ),
    "data.train_on: only answers are trained by default, and a `text` row is trained whole": (
        "assistant_only_loss completion_only_loss train_on_inputs train_on_prompt loss_scale"
    ),
    "data.pad_seq_length_to_mult": "pad_to_multiple_of",
    "parallel.tp": "tensor_model_parallel_size tensor_parallel_size tp_size",
    "parallel.pp": "pipeline_model_parallel_size pipeline_parallel_size",
    "parallel.cp": "context_parallel_size cp_size",
    "parallel.ep": "expert_model_parallel_size expert_parallel_size",
    "parallel.expert_tp": "expert_tensor_parallel_size",
    "parallel.gtp to shard the weights; the optimizer's state is always sharded": (
        "fsdp fsdp_config deepspeed use_distributed_optimizer"
    ),
    "parallel.timeout_minutes": "ddp_timeout",
    "precision=bf16, fp32 or fp8": "bf16 torch_dtype dtype mixed_precision fp8 fp8_format",
    "precision.scaling, with precision=fp8": "fp8_recipe",
    "optim.lr": "learning_rate",
    "optim.min_lr_ratio, the last rate as a share of optim.lr": "min_lr min_lr_rate cosine_min_lr_ratio",
    "optim.decay_steps, with optim.schedule=wsd": "num_decay_steps lr_wsd_decay_iters",
    "optim.min_lr_ratio and optim.decay_steps": "lr_scheduler_kwargs",
    "optim.betas": "adam_beta1 adam_beta2",
    "optim.eps": "adam_epsilon adam_eps",
    "optim.clip_grad": "max_grad_norm",
    "optim.schedule": "lr_scheduler_type lr_scheduler lr_decay_style scheduler",
    "optim.warmup_steps, where a value below 1 is a share of all steps": (
        "warmup_ratio lr_warmup_fraction lr_warmup_iters"
    ),
    "peft=lora": "use_peft adapter tuner_type train_type finetuning_type peft_config",
    "peft.rank, with peft=lora": "lora_r lora_rank r",
    "peft.alpha, with peft=lora": "lora_alpha",
    "peft.targets, with peft=lora": "target_modules lora_target_modules lora_target lora_target_linear",
    "peft.modules_to_save, with peft=lora": "lora_modules_to_save",
    "trainer.max_epochs": "num_train_epochs num_epochs epochs",
    "trainer.max_steps": "train_iters",
    "trainer.val_check_interval": "eval_steps eval_interval eval_strategy evaluation_strategy",
    "trainer.log_every_n_steps": "logging_steps log_interval",
    "trainer.devices": "nproc_per_node num_processes",
    "trainer.num_sanity_val_steps": "eval_on_start",
    "output_dir": "save",
    "checkpoint.every_n_steps or checkpoint.every_n_epochs": "save_steps save_interval save_strategy",
    "checkpoint.keep_last": "save_total_limit",
    "checkpoint.monitor": "metric_for_best_model load_best_model_at_end",
    "checkpoint.mode": "greater_is_better",
    "checkpoint.background": "async_save",
    "callbacks=early_stopping": "early_stopping_patience",
    "logger=tensorboard, wandb or csv": "report_to",
    "resume": "resume_from_checkpoint",
    "model.path to start from a model's weights, or resume to go on with a run": "finetune",
    "generate.samples": "num_return_sequences",
    "generate.temperature, where 0 is greedy": "do_sample",
}
# Why we have no such option, and the other trainers' names for it.
_LEFT_OUT = {
    "dropout stays off, as its random masks would make the result depend on the layout": (
        "lora_dropout dropout attention_dropout hidden_dropout disable_dropout"
    ),
    "its random noise would make the result depend on the layout": "neftune_noise_alpha",
    "bf16 has the range of fp32, and needs no loss scaling. Use precision=bf16": "fp16",
    "only plain LoRA is built. For rsLoRA's scale, multiply peft.alpha by sqrt(rank)": (
        "use_dora use_rslora"
    ),
    "the kernels are picked to fit the model": (
        "attn_implementation flash_attention attention_backend use_liger_kernel torch_compile"
    ),
    "the reference's log-probabilities are always computed once, before training, and cached": (
        "precompute_ref_log_probs sync_ref_model"
    ),
    "no token is ever dropped for an expert's capacity, as that would depend on the layout": (
        "moe_expert_capacity_factor"
    ),
    "interleaved pipelines are not built yet": (
        "virtual_pipeline_model_parallel_size num_layers_per_virtual_pipeline_stage"
    ),
    "rows are packed by their lengths, so there is no padding to save": "group_by_length",
    "the optimizer is always AdamW, with its state sharded over the ranks": "optimizer",
    "a run uploads nothing. Run `hf upload NAME RUN/hf` when it has ended": "push_to_hub hub_model_id",
}
_NOT_BUILT = "Online methods, which generate while they train, are not built yet."
_CHOICES = {
    "task/orpo": "ORPO is a loss here: use task=dpo loss=orpo.",
    "task/simpo": "SimPO is a loss here: use task=dpo loss=simpo.",
    "task/ipo": "IPO is a loss here: use task=dpo loss=ipo.",
    "task/cpo": "CPO with its SimPO loss is task=dpo loss=simpo task.rpo_alpha=1.",
    "task/rm": "Use task=reward.",
    "task/pt": "Use task=sft on rows of `text`.",
    "task/pretrain": "Use task=sft on rows of `text`.",
    "task/ppo": _NOT_BUILT,
    "task/grpo": _NOT_BUILT,
    "peft/qlora": "Use peft=lora model.quantize=nf4.",
    "peft/full": "Use peft=none.",
    "precision/fp16": "bf16 has the range of fp32, and needs no loss scaling: use precision=bf16.",
}


def advice_for_key(key: str) -> str | None:
    """Other trainers' options have no groups, so only the last part of the key counts."""
    name = "model_name" if key == "model.name" else key.rpartition(".")[2].replace("-", "_")
    for ours, names in _EQUIVALENTS.items():
        if name in names.split():
            return f"Here, use {ours}."
    for reason, names in _LEFT_OUT.items():
        if name in names.split():
            return f"It is left out on purpose: {reason}."
    return None


def advice_for_choice(group: str, name: str) -> str | None:
    return _CHOICES.get(f"{group}/{name}")
