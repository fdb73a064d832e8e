"""python recipes/evaluate.py task=sft model.path=DIR_OR_HUB_ID data.test=chats.jsonl

The same as `nemo-lite evaluate`.
"""

import sys

from nemo_lite.cli import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
