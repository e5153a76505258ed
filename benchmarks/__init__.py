"""Benchmarks: `pytest benchmarks/`. See conftest.py for how to write one."""
