"""All outbound connections."""
