"""Reading the weight files of torchvision, detectron2 and mmdetection."""
