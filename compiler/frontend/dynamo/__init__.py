"""The Dynamo backend behind `torch.compile(model, backend="stepwell")`."""
