"""A caller's JSON schema: read within limits, relaxed to what llguidance enforces, and checked."""
