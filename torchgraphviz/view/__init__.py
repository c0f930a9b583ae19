"""Graph to what a picture shows."""
