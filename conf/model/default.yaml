path: null  # a tiny model with random weights
revision: null
random_init: false
reset_head: false
trust_remote_code: false
backend: auto
recompute: none  # selective, full, a number of layers, or auto
quantize: ${oc.select:adapter.quantize,null}  # see peft/lora.yaml
reference: null  # for DPO, KTO and GRPO; model.path, as it starts
teacher: null  # for task=distill
teacher_quantize: null
router_aux_loss_coef: 0.0
freeze: []
new_tokens: []
