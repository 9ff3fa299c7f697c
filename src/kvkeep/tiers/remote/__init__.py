"""The remote tier: storage that many machines share. docs/remotes.md describes its layout."""
