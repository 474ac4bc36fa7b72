"""A pytest plugin that gives each test its own fork of a spec's machines.

Other Python programs can use the classes `Spec` and `Network` directly.
"""

from .network import Network, Spec, SpecError

__all__ = ["Network", "Spec", "SpecError"]
