"""The CPU back end, which generates native code through LLVM."""
