"""The comparison of two live servers, which sends both the same requests in turn."""
