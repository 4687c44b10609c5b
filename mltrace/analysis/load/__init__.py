"""What a server did under each stage of load, and the capacity that follows."""
