"""One file for each command, named for it. `api` and `cli` only call these."""
