"""From text and pictures to tensors, the same way in training and inference."""
