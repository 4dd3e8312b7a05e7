"""A folder for each family of models, whose `routes.choose` picks the engine."""
