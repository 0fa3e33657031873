"""C and C++, compiled by the host's compiler."""
