"""The servers' APIs, called dialects: how to encode a request and decode its reply."""
