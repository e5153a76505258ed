"""The private ops that the packed encoder and the tape are built from."""
