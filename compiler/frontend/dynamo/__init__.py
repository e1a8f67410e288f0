"""`torch.compile(model, backend="stepwell")`."""
