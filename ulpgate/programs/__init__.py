"""How to prepare and run users' code. Nothing here knows what it is judged against."""
