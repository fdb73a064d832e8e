history:
  _target_: my_parts.LossHistory
  path: ${output_dir}/losses.txt
