"""The reference ladder: bounded fp64, certified polynomials, exact points, and mpmath on top."""
