"""Running a trained model, and evaluating it."""
