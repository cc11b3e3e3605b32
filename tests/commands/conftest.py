from tests.inference.conftest import (  # noqa: F401
    detector,
    own_working_folder,
    shapes_root,
    tiny_checkpoint,
    tiny_mask_rcnn,
    tiny_retinanet,
)
