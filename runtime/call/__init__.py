"""What one call needs: its signature, its arrays, its memory and its errors."""
