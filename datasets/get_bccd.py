"""Fetch BCCD: 364 images of blood cells in three classes, under the MIT licence."""

from fetching import Archive, main

# No checksum is published. The commit fixes the content, and the zip file has a CRC for each member.
COMMIT = "d272fb14cdff6e473fafeeeba32aba5f560e9e43"
ARCHIVES = [
    Archive(f"https://github.com/Shenggan/BCCD_Dataset/archive/{COMMIT}.zip", None, f"BCCD_Dataset-{COMMIT}/BCCD"),
]

if __name__ == "__main__":
    main("bccd", __doc__, ARCHIVES)
