"""python recipes/train.py task=dpo model.path=DIR_OR_HUB_ID data.train=pairs.jsonl

The same as `nemo-lite train`.
"""

import sys

from nemo_lite.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
