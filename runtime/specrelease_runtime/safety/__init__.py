"""What may speculate, and when: the ladder, grants, blocks and the live audit."""
