"""What a model keeps between calls: copied for tracing, and then carried or refused."""
