"""Sessions and their resumable streams, which any worker can serve."""
