"""python tools/bench.py --help

The same as `nemo-lite bench`.
"""

import sys

from nemo_lite.cli import main

if __name__ == "__main__":
    sys.exit(main(["bench", *sys.argv[1:]]))
