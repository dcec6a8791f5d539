"""On-disk storage: the container format of saved models, the disk cache and checksums."""
