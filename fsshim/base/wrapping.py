"""The two classes of wrapt that the patches use. wrapt is slow to import, so only a heavy library loads this module.

A site install carries a copy under a private name, since a user's environment may have any wrapt or none.
"""

try:
    from ._wrapt.wrappers import FunctionWrapper, ObjectProxy
except ModuleNotFoundError:
    from wrapt import FunctionWrapper, ObjectProxy

__all__ = ["FunctionWrapper", "ObjectProxy"]
