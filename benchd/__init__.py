"""A canary and benchmark for LLM inference servers."""

__version__ = "0.1.0"
