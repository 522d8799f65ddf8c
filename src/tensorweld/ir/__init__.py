"""The tensor IR: types, ops, graphs, and their builder, verifier and printer."""
