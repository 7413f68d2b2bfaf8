"""The routes of grouped products. They take a problem as it is, with all its stages."""
