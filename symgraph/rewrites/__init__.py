"""Graph rewrites: one engine, and rules by subject."""
