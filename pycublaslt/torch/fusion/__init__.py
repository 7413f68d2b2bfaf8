"""`fuse`: a model's blocks with their gates, norms and residual additions inside pycublaslt's layers."""
