"""The cluster wiring: join workers order the input into one topic, which every replica applies."""
