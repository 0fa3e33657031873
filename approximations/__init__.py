"""What is evaluated: formats, operations, formulas and the catalogue. Nothing here is public."""
