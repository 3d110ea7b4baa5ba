"""Near-duplicates and outliers."""
