"""Positions, shuffles, splits and states. Pure: no Ray and no files."""
