"""The tensors of checkpoints, of final/ and of an adapter to start from."""
