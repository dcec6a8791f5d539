"""Front ends: importers from model formats to the graph IR."""
