"""The servers' dialects: building a request, decoding its events."""
