"""git's smart HTTP protocol and the LFS batch API."""
