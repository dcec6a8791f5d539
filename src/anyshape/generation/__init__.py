"""Text generation: `Decoder` and its KV cache."""
