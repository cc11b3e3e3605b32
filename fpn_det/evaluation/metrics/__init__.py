"""Metrics: COCO mAP, VOC mAP and proposal recall."""
