"""Playing games: who sits where, what each policy learns from, and how it scores."""
