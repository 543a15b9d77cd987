"""Decides which alerts are due, and delivers them to the administrator's command or webhook."""
