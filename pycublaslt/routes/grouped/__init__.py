"""The backends of grouped GEMMs. They take a problem as it is, with all its stages."""
