"""Code generators. They see loop kernels and host steps, never operators."""
