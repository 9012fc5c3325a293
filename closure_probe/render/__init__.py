"""From frozen data to text."""
