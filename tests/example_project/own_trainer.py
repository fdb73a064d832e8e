"""python own_trainer.py RANKS OUT [OVERRIDES]: the experiment in a `lightning.Trainer` of your own."""

import sys

import lightning
from my_parts import LossHistory

import nemo_lite

ranks, out, *overrides = sys.argv[1:]
config = nemo_lite.load_config(["experiment=mine", *overrides], config_dir="conf")
module = nemo_lite.GPTModule.from_config(config)
trainer = lightning.Trainer(
    strategy=nemo_lite.MegatronStrategy.from_config(config),
    accelerator=config.trainer.accelerator,
    devices=int(ranks),
    max_steps=config.trainer.max_steps,
    callbacks=[LossHistory(f"{out}/losses.txt")],
    default_root_dir=out,
    log_every_n_steps=1,
)
trainer.fit(module, datamodule=nemo_lite.DataModule.from_config(config))
module.export_hf(f"{out}/hf")
