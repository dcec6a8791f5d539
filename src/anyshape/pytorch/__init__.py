"""The PyTorch integration: graph capture, the compiled module and the Dynamo backend."""
