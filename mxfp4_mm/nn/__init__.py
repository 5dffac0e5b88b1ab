"""What lies beneath `linear` and the layers: their checks, torch operators and packed parameters."""
