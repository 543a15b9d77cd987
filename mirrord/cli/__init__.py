"""mirrorctl: arguments in, text out. It starts fast, so it loads no networking library."""
