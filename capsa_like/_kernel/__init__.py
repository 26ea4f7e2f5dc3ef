"""The result, and every entropy, mutual information and variance split. It knows three families, and no task.

Shapes are flat: draws are (*levels, P, C), as `layout.py` says.
"""
