"""Compares anyshape with eager PyTorch on the samples that PyTorch tests its own operators on."""
