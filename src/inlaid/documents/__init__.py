"""What is known of pages without a model: their markup, their ink and their printed values."""
