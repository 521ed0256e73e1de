"""How work reaches the devices: compute settings, executors, compilation and parallelism."""
