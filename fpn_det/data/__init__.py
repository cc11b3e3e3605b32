"""Annotation files become records, and records become batches."""
