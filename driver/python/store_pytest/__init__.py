"""A pytest plugin that gives each test its own fork of a spec's machines.

A *spec* is a Nix file that describes machines, and may have a `testScript` that prepares them. A
*fork* is a running copy of the prepared machines, restored from a snapshot.

Other Python programs can use the classes `Spec` and `Network` directly.
"""

from .network import Network, Spec, SpecError

__all__ = ["Network", "Spec", "SpecError"]
