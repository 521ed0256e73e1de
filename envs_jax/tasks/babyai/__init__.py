"""BabyAI in text: its rules, its missions, its expert and its observations."""
