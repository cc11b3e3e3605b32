"""The same as `fpn-det convert`."""

import sys

from fpn_det.cli import main

if __name__ == "__main__":
    sys.exit(main(["convert", *sys.argv[1:]]))
