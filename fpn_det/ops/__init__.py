"""Small pure pieces of the detector: boxes, anchors, matching, sampling, NMS, RoIAlign and resizing."""
