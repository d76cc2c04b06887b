"""The choice of how many tokens to propose in a round."""
