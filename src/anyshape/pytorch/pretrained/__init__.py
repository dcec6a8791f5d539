"""Models of transformers: traces that outlive the process, and a KV cache that stays in place."""
