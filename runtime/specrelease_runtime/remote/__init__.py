"""The remote drafter: a draft model in a process of its own, which several targets share."""
