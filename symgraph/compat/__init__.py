"""The bridge from Theano: `import theano`, and the command `symgraph run`. Nothing else imports this package."""

from symgraph.compat.modules import install
from symgraph.compat.running import run_command as run_command

__all__ = ["install"]
