"""Fetch Pascal VOC 2007 trainval and test, and 2012 trainval: about 3 GB."""

from fetching import Archive, main

HOST = "https://thor.robots.ox.ac.uk/pascal/VOC"
ARCHIVES = [
    Archive(f"{HOST}/voc2007/VOCtrainval_06-Nov-2007.tar", "c52e279531787c972589f7e41ab4ae64"),
    Archive(f"{HOST}/voc2007/VOCtest_06-Nov-2007.tar", "b6e924de25625d8de591ea690078ad9f"),
    Archive(f"{HOST}/voc2012/VOCtrainval_11-May-2012.tar", "6cd6e144f989b92b3379bac3b3de84fd"),
]

if __name__ == "__main__":
    main("voc", __doc__, ARCHIVES)
