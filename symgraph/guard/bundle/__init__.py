"""A saved call: `snapshot` is what it holds, and `archive` is its file."""
