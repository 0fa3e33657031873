"""The ways in: HTTP, the command line and the dashboard. Nothing here is public."""
