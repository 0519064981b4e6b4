"""All that reaches into other libraries."""
