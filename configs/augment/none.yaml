# @package train
augment: []
