# Needs the wandb package. Other arguments of wandb.init take a +.
_target_: lightning.pytorch.loggers.WandbLogger
save_dir: ${output_dir}
project: ${oc.env:WANDB_PROJECT,nemo-lite}
entity: null
group: null
name: null  # the folder's name
id: null  # the run's own, which a resumed run keeps
offline: false
