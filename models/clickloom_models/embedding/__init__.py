"""Word vectors learned from clicks (Lee and Hu, 2015), and the similarities they give."""
