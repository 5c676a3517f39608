"""bareloop beside the floor and its peers. Run `python -m benchmarks`; see docs/performance.md."""
