"""What runs a network: torch for a checkpoint, and OpenVINO or onnxruntime for an exported file."""
