"""One adapter an engine. They translate its calls and hold no storage logic."""
