"""Chooses each step and turns it into arrays. Nothing here imports torch."""
