"""Certification's prompts. Each repeats itself, so that every kind of proposer has guesses."""

PROMPTS = (
    "north, east, south, west, north, east, south, west, north, east,",
    "def area(width, height):\n    return width * height\n\ndef perimeter(width,",
    "The ferry leaves at nine. The ferry returns at noon. The ferry leaves",
    "Order 1: two teas. Order 2: two buns. Order 3: two",
)
