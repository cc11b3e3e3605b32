"""Which images are for training and which for validation, and keeping it so."""
