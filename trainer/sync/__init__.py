"""Keep a run in a second place, the Hub or a bucket, and fetch it from there."""
