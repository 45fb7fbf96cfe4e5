"""From text and images to tensors, the same way in training and inference."""
