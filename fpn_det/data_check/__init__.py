"""The `check` command: what is wrong with a data set, how it suits the model, and what would suit it better."""
