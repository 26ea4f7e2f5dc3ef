"""The result type, and every split of uncertainty into its aleatoric and epistemic parts.

This is pure tensor maths, on the flat shapes of `layout.py`. It knows three families of distribution, and no task.
"""
