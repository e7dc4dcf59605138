"""What a model is for, and the inputs that it takes."""
