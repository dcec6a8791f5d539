"""The converters, one module per family. The registry finds the modules by itself."""
