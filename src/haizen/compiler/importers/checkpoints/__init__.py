"""The files that torch.save writes: a state_dict, a checkpoint that holds one, or a whole model."""
