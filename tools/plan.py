"""python tools/plan.py model.path=DIR_OR_HUB_ID data.train=rows.jsonl trainer.devices=8 --gpu-memory 80

The same as `nemo-lite plan`.
"""

import sys

from nemo_lite.cli import main

if __name__ == "__main__":
    sys.exit(main(["plan", *sys.argv[1:]]))
