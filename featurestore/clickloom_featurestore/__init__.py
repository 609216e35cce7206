"""What is kept and served: counters, catalogue, matrix, log, models and the Feast stores."""
