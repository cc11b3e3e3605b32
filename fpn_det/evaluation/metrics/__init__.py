"""Scores: COCO, VOC and proposal recall."""
