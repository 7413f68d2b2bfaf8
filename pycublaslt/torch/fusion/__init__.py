"""`fuse`: a model's blocks with their gates, norms and residual additions inside our layers."""
