"""One attempt on one mirror."""
