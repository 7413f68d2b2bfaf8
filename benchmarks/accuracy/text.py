"""The first two chapters of Lewis Carroll's Alice's Adventures in Wonderland (1865), which is in the public domain."""

from pathlib import Path

import pycublaslt as lt

TEXT = (Path(__file__).parent / "alice.txt").read_text()
POLICIES = {
    "dense": None,
    "INT8": lt.PerChannelInt8(),
    "FP8": lt.PerChannelFp8(),
    "INT4, groups of 32, zero points": lt.PerGroupInt4(32, symmetric=False),
    "INT4, groups of 128, zero points": lt.PerGroupInt4(128, symmetric=False),
    "INT4, groups of 64": lt.PerGroupInt4(64),
    "INT4, groups of 128": lt.PerGroupInt4(128),
    "FP4, groups of 32": lt.PerGroupFp4(32),
    "NF4, groups of 64": lt.PerGroupNf4(64),
}
