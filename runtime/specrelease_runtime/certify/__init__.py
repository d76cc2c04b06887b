"""What a pod measures about its bundle before any live request speculates."""
