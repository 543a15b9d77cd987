"""What travels over the daemon's socket."""
