"""The kernels that lie between a decoder's GEMMs while it generates one token for each sequence."""
