"""The drop-in path, for `torch.compile` and `enable`: the batch is inferred, and the backend does the padding."""
