"""`python eval.py ...` is `minillm eval ...`. To see how a text is scored, read minillm/evaluation/perplexity.py."""

import sys

from minillm.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
