name: lora
rank: 16
alpha: 32
targets: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
modules_to_save: []
