"""A mixture of experts: route each token, send it to its experts, and sum what they return.

Shapes: T this rank's tokens, H hidden size, E experts, K experts that a token chooses.
"""
