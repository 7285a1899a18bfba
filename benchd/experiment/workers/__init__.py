"""`--workers`: sends one run's load from several processes on this machine.

The parent detects the server, calibrates, scrapes, and keeps the figures and the outputs, exactly
as it does alone. Each worker only sends its shard of the requests, and reports their entries a few
dozen times a second. The parent puts these back into the order in which they were emitted, so
nothing that reads them can tell how many processes there were.
"""
