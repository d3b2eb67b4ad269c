"""`python train.py ...` is `minillm train ...`."""

import sys

from minillm.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
