"""A run as a whole: its plan, its folder, its first weights, and saving and resuming it."""
