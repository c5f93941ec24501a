"""Ways to hold fewer activations, none of which changes the result."""
