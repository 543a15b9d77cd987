"""The long-lived process: socket server, scheduler, sweep and audit."""
