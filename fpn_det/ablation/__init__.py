"""The FPN paper's ablations, trained on any data and set beside its figures."""
