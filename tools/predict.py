"""The same as `fpn-det predict`."""

import sys

from fpn_det.cli import main

if __name__ == "__main__":
    sys.exit(main(["predict", *sys.argv[1:]]))
