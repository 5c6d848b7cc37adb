"""Python 2 programs, translated in memory as they are imported.

`syntax` makes the text parse, and `semantics` changes the tree where the same text would now mean something else.
The result calls `operations`, and sees the built-in names of `names` and the modules of `library`.
"""

from symgraph.compat.python2.importing import Python2Loader, enable

__all__ = ["Python2Loader", "enable"]
