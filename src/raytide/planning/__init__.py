"""What to launch: packing, groups, limits and prices. No I/O."""
