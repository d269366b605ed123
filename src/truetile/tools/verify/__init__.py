"""`truetile verify`: the promise and the accuracy of one model, on this machine."""
