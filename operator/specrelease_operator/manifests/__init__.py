"""How each kind of object is written, and how it is read back."""
