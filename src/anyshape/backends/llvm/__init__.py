"""What the back ends share: the LLVM builder, and native code for the host program."""
