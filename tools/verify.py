"""python tools/verify.py task=dpo trainer.devices=4 parallel.tp=2 parallel.cp=2

The same as `nemo-lite verify`.
"""

import sys

from nemo_lite.cli import main

if __name__ == "__main__":
    sys.exit(main(["verify", *sys.argv[1:]]))
