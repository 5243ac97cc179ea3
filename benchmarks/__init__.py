"""Benchmarks. `scripts/benchmark [NAME...]` runs them."""
