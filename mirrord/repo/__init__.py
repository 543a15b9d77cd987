"""Reading source repositories. Nothing here writes to one."""
