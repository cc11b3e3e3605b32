"""The same as `fpn-det train`."""

import sys

from fpn_det.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
