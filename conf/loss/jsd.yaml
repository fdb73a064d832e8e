_target_: nemo_lite.losses.JSDLoss
beta: 1.0  # 0 is KL(teacher || student), and 1 the reverse
temperature: 1.0
