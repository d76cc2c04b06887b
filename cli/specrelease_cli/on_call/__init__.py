"""What the person on call uses: to see a release, and to steer it."""
