"""The regression alarm: pure logic over the record stream, timed by the records alone."""
