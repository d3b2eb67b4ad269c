"""Benchmark scripts and their helper modules.

Run a benchmark from the repository root: `python -m benchmarks.NAME --help`.
"""
