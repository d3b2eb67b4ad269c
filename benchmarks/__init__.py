"""Each module is one measurement. Run it from the checkout: `python -m benchmarks.NAME --help`."""
