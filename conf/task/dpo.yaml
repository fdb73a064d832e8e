name: dpo
rpo_alpha: null
