"""Queries on a torch.fx graph for the other folders: operators, source lines, shared memory."""
