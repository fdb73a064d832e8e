accelerator: auto
devices: auto
num_nodes: 1
max_steps: null
max_epochs: null  # 3, unless max_steps is set
val_check_interval: null  # after each epoch
log_every_n_steps: 1
enable_progress_bar: true
