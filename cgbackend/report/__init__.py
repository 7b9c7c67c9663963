"""What ran and why: `stats`, `explain`, `draw` and `suggest_sizes`."""
