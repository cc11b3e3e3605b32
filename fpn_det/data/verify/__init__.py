"""Checks of a data set: its labels, its images and its duplicates."""
