"""The public array and dictionary transforms."""
