"""What goes to disk: the container format of saved models, the disk cache and checksums."""
