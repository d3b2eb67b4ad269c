"""Everything that depends on an older checkpoint format."""
