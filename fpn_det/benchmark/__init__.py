"""Time this project and torchvision side by side."""
