"""Output networks: the actor and critics of SAC, and the dueling head and return distributions of Rainbow."""
