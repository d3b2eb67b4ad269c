"""`python train.py ...` is `minillm train ...`. To see how a model is trained, read minillm/training/train.py."""

import sys

from minillm.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
