"""The worker threads, and how many cores this process may use."""
