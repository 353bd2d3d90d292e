"""Any map-style dataset, behind the loader."""
