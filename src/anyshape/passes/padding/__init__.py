"""Computes only the rows of a padded batch that some output depends on."""
