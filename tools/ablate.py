"""The same as `fpn-det ablate`."""

import sys

from fpn_det.cli import main

if __name__ == "__main__":
    sys.exit(main(["ablate", *sys.argv[1:]]))
