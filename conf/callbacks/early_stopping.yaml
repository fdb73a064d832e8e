# Needs validation rows. checkpoint.monitor=val_loss also exports the best step, not the last.
early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: val_loss
  mode: min
  patience: 3  # validations
  min_delta: 0.0
