"""The CPU executor: lane programs compiled to vector code with LLVM."""
