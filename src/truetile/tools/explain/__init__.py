"""What a call would plan on a chip, and why, worked out from sizes alone: no tensor, torch or GPU is needed."""
