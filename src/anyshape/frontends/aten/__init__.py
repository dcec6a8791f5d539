"""The ATen front end: imports the graphs that `pytorch/capture/` makes, and needs no torch."""
