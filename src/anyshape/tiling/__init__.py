"""Tiling: how a kernel is cut into tiles and tasks, as functions of sizes and a target."""
