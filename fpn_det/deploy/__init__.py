"""A checkpoint as one ONNX file, checked against it."""
