"""Programs that generate files in the source tree."""
