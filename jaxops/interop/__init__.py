"""Layouts and calling conventions of other libraries. None of them is imported."""
