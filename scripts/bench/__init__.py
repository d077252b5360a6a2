"""The benchmarks. `scripts/benchmark NAME` runs one."""
