"""A differential fuzzer: random dynamic-shape ONNX graphs, compared with onnxruntime."""
