"""What is asked of a clustering, and the clusters that a store keeps."""
