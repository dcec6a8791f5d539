"""All that needs torch: graph capture, the compiled module and the Dynamo backend."""
