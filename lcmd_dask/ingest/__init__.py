"""From users' inputs to features in the store, checked as they are copied."""
