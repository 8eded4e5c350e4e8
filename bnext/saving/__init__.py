"""`save_memory`: take layers' outputs out of autograd's graph, and rebuild them for backward.

A layer keeps its input, and whatever reads its output keeps that too. One pass of `apply` makes the
second from the first. So each layer looks through the part of the graph that has grown since the
last one, and puts a recipe in the place of every earlier output that a node has saved. The output's
memory is then freed as soon as the model's own variables let go of it.
"""
