"""Times adcp-http beside its peers: `python -m benchmarks --help`."""
