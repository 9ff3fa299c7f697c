"""What a runtime's threads do behind the requests' backs."""
