"""PyTorch programs. `capture/` needs torch to make a plain-data graph; lowering it does not."""
