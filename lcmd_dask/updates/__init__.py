"""From one generation of a store to the next."""
