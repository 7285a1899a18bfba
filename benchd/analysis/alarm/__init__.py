"""The regression alarm: pure logic over the record stream, and timed by it.

All of its state is structs, so that the daemon can store it as it is.
"""
