"""Each item's nearest neighbours under the fused measures."""
