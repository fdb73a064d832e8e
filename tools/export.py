"""python tools/export.py CHECKPOINT_OR_RUN OUT

The same as `nemo-lite export`.
"""

import sys

from nemo_lite.cli import main

if __name__ == "__main__":
    sys.exit(main(["export", *sys.argv[1:]]))
