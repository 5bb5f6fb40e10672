"""Reads a program without running it: what its names refer to, and which are devices, models and batches."""
