"""A file for each `mirrorctl` command, or family of commands."""
