_target_: my_parts.ExponentialLoss
beta: 0.05
