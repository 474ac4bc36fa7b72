"""Forks of a spec's prepared network, for pytest and for any other Python program."""

from .network import Network, Spec, SpecError

__all__ = ["Network", "Spec", "SpecError"]
