"""The error analysis behind the report: thresholds, kinds of error, and the stages at which objects are lost."""
