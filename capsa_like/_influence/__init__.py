"""First-order effects of example weights: H⁻¹ ∇ log pᵢ, summed under weights or seen from a prediction."""
