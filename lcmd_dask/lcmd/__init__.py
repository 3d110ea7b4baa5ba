"""Locally constrained mixed diffusion with self-adaptive neighbourhoods (Luo et al., 2012)."""
