"""For each kind of GPU: its heuristic, and the plans that the tuner races."""
