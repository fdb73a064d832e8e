"""python recipes/predict.py model.path=runs/cls/hf data.test=rows.csv output_dir=runs/scores

The same as `nemo-lite predict`.
"""

import sys

from nemo_lite.cli import main

if __name__ == "__main__":
    sys.exit(main(["predict", *sys.argv[1:]]))
