"""`gather`: TensorFlow's GatherV2."""
