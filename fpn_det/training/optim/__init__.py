"""The optimiser, the learning rate's schedule, the loss scaler and the moving average of the weights."""
