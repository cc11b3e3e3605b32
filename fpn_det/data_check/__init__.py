"""The `check` command: a data set's problems, how well it suits the model, and suggested settings."""
