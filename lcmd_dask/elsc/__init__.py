"""Ensemble-based locality sensitive clustering (Gao et al., 2013)."""
