"""What OpenCV alone would misread: deep and many-band images, TIFF, HEIF, and JPEGs that are cut short."""
