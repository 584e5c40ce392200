"""Files that go between this computer and a bucket directly, by addresses that the controller signs."""
