"""From torch's modules and graphs to a plain-data program. Only this package imports torch."""
