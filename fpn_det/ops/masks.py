"""What a mask head should say of each RoI: its object's mask, seen through the RoI."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fpn_det.ops.boxes import box_area
from fpn_det.structures import Masks


def crop_masks(masks: Masks, sizes: Tensor, owners: Tensor, rois: Tensor, side: int, aligned: bool) -> Tensor:
    """[R, 4] RoIs, with the [R, 2] image and object of each -> [R, side, side]: how much of each bin it covers."""
    import torchvision  # noqa: F401  # slow to import, and only training on masks needs it

    windows, ends, limits = (part.tolist() for part in (masks.windows, box_area(masks.windows).cumsum(1), sizes))
    crops = rois.new_zeros(len(rois), side, side)
    owners = owners.cpu()
    for owner in owners.unique(dim=0):
        image, number = owner.tolist()
        own = (owners == owner).all(1).nonzero()[:, 0]
        x1, y1, x2, y2 = windows[image][number]
        end = ends[image][number]
        height, width = limits[image]
        bitmap = masks.pixels[image, end - (x2 - x1) * (y2 - y1) : end].view(1, 1, y2 - y1, x2 - x1)
        # RoIAlign repeats a map's outermost pixels, which is right only at the edge of the image.
        left, right, top, bottom = map(int, (x1 > 0, x2 < width, y1 > 0, y2 < height))
        bitmap = F.pad(bitmap, (left, right, top, bottom)).to(rois.dtype)
        moved = rois[own] - rois.new_tensor([x1 - left, y1 - top] * 2)
        # The bare operator: where a GPU is to repeat its results, the function would start torch's compiler.
        crops[own] = torch.ops.torchvision.roi_align(bitmap, F.pad(moved, (1, 0)), 1.0, side, side, -1, aligned)[:, 0]
    return crops
