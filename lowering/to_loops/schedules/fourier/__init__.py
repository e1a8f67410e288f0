"""The schedule for Fourier transforms."""
