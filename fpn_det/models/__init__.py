"""The plain model: the only definition of the maths."""
