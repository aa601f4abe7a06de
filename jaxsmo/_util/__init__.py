"""Utilities that any program needs. None of them knows about support vector machines."""
