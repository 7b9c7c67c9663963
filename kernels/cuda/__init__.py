"""The Triton forms of our ops. Each is imported at its first use."""
