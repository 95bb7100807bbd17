"""The private names of other libraries that lit_cp relies on, a file for each. Tests hold their signatures."""
