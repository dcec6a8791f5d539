"""Importers from model formats to graphs of primitives."""
