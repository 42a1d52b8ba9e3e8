"""The values that everything else passes around. Frozen, serialisable, no I/O."""
