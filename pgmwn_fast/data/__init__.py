"""Reading, splitting, tokenising and packing."""
