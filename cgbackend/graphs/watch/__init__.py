"""What a split op reads and writes besides its arguments."""
