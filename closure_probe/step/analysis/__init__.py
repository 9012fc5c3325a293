"""From events to allocations: their peak, their roles, who holds them, and their timeline."""
