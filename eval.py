"""`python eval.py ...` is `minillm eval ...`."""

import sys

from minillm.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
