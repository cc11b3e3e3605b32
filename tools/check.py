"""The same as `fpn-det check`."""

import sys

from fpn_det.cli import main

if __name__ == "__main__":
    sys.exit(main(["check", *sys.argv[1:]]))
