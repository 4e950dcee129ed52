"""Run one with `python -m benchmarks.<name>` from the repository root."""
