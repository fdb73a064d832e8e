path: null  # a tiny model with random weights
revision: null
random_init: false
reset_head: false
trust_remote_code: false
backend: auto
recompute: none
quantize: ${oc.select:adapter.quantize,null}  # see peft/lora.yaml
reference: null  # for DPO and KTO; model.path, as it starts
router_aux_loss_coef: 0.0
freeze: []
new_tokens: []
