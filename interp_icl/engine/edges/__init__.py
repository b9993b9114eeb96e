"""Run a model as a graph in which every reader has an input of its own."""
