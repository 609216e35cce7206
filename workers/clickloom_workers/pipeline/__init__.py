"""What the writer does with each batch: join, commit, count, label, embed and retain."""
