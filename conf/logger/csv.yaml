# A resumed run gets the next csv/version_N.
_target_: lightning.pytorch.loggers.CSVLogger
save_dir: ${output_dir}
name: csv
