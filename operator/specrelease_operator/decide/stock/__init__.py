"""What differs for a stock engine, whose pods either always speculate or never do."""
