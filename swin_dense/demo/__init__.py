"""`swin-dense demo`: two small models, trained on generated shapes."""
