"""Where a run's metrics and messages go. To add a logger, start at logger.py."""
