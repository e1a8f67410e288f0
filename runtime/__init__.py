"""Calls compiled code. It knows nothing of the compiler, and imports only NumPy and llvmlite."""
