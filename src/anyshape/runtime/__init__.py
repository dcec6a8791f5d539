"""What a compiled program needs in order to run. It imports no part of the compiler."""
