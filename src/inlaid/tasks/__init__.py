"""One module for each ability: a call becomes sequences, and their outputs become a result."""
