"""A rank's process: its job, its device, its heartbeat and its entry point."""
