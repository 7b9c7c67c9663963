"""The folder that `cache_dir` names, and how a value is recognised in another process."""
