"""Static analyses: shapes and value ranges."""
