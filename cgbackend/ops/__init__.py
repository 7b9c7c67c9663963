"""Declaring an op, what is known of ops, and the context that they read."""
