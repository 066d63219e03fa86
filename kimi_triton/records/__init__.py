"""What crosses between the prompt side and the engine: plain data, with no torch."""
