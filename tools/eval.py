"""The same as `fpn-det eval`."""

import sys

from fpn_det.cli import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
