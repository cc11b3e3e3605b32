"""The same as `fpn-det benchmark`."""

import sys

from fpn_det.cli import main

if __name__ == "__main__":
    sys.exit(main(["benchmark", *sys.argv[1:]]))
