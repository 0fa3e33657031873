"""Where inputs come from: every value, given points, a directed search or families of rows."""
