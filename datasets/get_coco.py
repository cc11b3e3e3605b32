"""Fetch COCO 2017 train and val: about 20 GB, and twice that on disk while it unpacks."""

from fetching import Archive, main

HOST = "http://images.cocodataset.org"
ARCHIVES = [
    Archive(f"{HOST}/annotations/annotations_trainval2017.zip", "f4bbac642086de4f52a3fdda2de5fa2c"),
    Archive(f"{HOST}/zips/val2017.zip", "442b8da7639aecaf257c1dceb8ba8c80"),
    Archive(f"{HOST}/zips/train2017.zip", "cced6f7f71b7629ddf16f17bbcfab6b2"),
]

if __name__ == "__main__":
    main("coco", __doc__, ARCHIVES)
