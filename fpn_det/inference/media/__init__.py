"""Image files and videos as a stream of frames."""
