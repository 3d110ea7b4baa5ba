"""Near-duplicates, leakage, outliers and labels."""
