"""Parsers for what file formats state and their decoders do not pass on. None decodes media."""
