"""The scheduled pipeline, in Gluon for Hopper. It owns data movement and scheduling, and none of the arithmetic."""
