"""The click model: an L1 logistic over binned features and their conjunctions."""
