"""Several roots as one data set.

reading  the entry: the steps below, in their order
roots    the layout and the name of each, and its splits as they were read
sides    a validation split for each set that has none
labels   the classes that each set labels, and the pictures that several sets label
"""
