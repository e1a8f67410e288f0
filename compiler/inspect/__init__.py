"""Profiling, verification and reports for a compiled function. All run only on request."""
