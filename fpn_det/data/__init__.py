"""Read annotation files into records, and load records as batches."""
