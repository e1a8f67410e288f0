"""A compiled model as an object file, a C header and a file of weights."""
