"""What to keep, what to write and whether to load: pure logic, for tiers and simulator alike."""
