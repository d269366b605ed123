"""The kernel contract: four gates that every case of every op must pass, and planted faults that must not."""
