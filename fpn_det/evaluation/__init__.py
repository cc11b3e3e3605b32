"""Scoring a detector or a results file, and the analysis behind the report."""
