"""The kernel's FUSE wire format, as far as it is decoded and encoded here and not by libfuse."""
