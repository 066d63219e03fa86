"""Rank 0 schedules, and the other ranks follow it."""
