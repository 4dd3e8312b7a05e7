"""What a smoother does: model size, level of expression, sub-models and risk."""
