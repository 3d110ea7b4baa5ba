"""Ways to compare items: the metrics, a measure that uses one, and the fusion of several."""
