"""What the other folders ask of a torch.fx graph: operators, source lines, shared memory."""
