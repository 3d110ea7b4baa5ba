"""Finding, naming and decoding image files, loose or packed in archives and tables."""
