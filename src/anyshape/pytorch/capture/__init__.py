"""Graph capture: turns torch's modules and FX graphs into a plain-data ATen program."""
