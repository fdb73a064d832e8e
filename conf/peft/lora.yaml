name: lora
# A key that you do not set has the default after the comma. But where model.path is an adapter, it takes that
# adapter's value. config/parse.py knows such a key by this interpolation.
rank: ${oc.select:adapter.rank,16}
alpha: ${oc.select:adapter.alpha,32}
targets: ${oc.select:adapter.targets,[q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj]}
modules_to_save: ${oc.select:adapter.modules_to_save,[]}
