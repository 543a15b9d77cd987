"""git and LFS over SSH."""
