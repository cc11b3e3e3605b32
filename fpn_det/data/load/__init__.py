"""From records to training batches: the sampler, augmentation and the loader."""
