"""The `graph` kind: a graph cut into parts, and subgraphs sampled across them."""
