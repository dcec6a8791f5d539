"""The converters of ONNX operators, one module per family. The registry discovers them."""
