"""What the methods that learn from their own episodes share."""
