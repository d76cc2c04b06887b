"""`specrelease evaluate`: the same requests under each policy, and what they prove."""
