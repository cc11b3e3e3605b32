"""Active learning and label errors: which images to label next, and which labels to check again."""
