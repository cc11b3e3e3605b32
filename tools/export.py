"""The same as `fpn-det export`."""

import sys

from fpn_det.cli import main

if __name__ == "__main__":
    sys.exit(main(["export", *sys.argv[1:]]))
