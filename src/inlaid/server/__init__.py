"""OpenAI's API over HTTP. It translates, and holds no inference logic."""
