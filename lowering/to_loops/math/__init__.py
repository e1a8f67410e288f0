"""Elementary functions and conversions of half types, as vector arithmetic."""
