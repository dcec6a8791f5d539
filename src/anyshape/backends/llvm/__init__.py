"""What the back ends share: the LLVM IR builder, and code generation for the host program."""
