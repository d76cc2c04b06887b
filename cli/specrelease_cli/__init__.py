"""The `specrelease` command: one file for each verb, each importing what it needs lazily."""
