"""Opens a `Document`, and renders its pages as a viewer shows them."""
