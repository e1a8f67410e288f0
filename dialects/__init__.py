"""Op definitions, verifiers and syntax. Nothing here transforms IR."""
