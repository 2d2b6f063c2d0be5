"""From a PyTorch model, through `torch.export`, to a program."""
