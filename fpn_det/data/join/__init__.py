"""Join several data sets into one.

reading  the entry point, which runs the steps below in order
roots    the layout and the name of each, and its splits as they were read
sides    a validation split for each set that has none
labels   the classes that each set labels, and the pictures that several sets label
"""
