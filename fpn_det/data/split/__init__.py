"""Split images into training and validation, and keep that split stable."""
