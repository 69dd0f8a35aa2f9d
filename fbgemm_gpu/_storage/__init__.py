"""Row sources that keep rows elsewhere than in one tensor: behind a cache, or in a store."""
