"""The same as `fpn-det select`."""

import os
import sys

if __name__ == "select":
    # A script in this folder has asked for the standard library's module of this name, and found this file first.
    # An import gives whatever is in sys.modules at its end, so the real one takes this file's place there.
    from importlib import import_module

    search_path = sys.path
    here = os.path.dirname(os.path.realpath(__file__))  # noqa: PTH120
    sys.path = [folder for folder in search_path if os.path.realpath(folder) != here]
    try:
        del sys.modules["select"]
        import_module("select")
    finally:
        sys.path = search_path

if __name__ == "__main__":
    from fpn_det.cli import main

    sys.exit(main(["select", *sys.argv[1:]]))
