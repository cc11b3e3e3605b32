"""A run as a whole, in the order in which `train` comes here.

data        opens the data set
resume      finds the checkpoint to continue from, and refuses changes that would make it another run
initialise  gives a new run its first weights
plan        joins those three into all that is decided before anything is written
folder      names and locks the run's files
state       holds the counters and the best score, which a checkpoint carries besides its tensors
saver       writes checkpoints in the background
"""
