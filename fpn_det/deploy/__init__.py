"""Export a checkpoint to one ONNX file, and check the file against the checkpoint."""
